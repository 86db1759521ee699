from tosac.cli import main

main()
