"""What a legal program is: the graph, the TOSA specification, fake operators and the manifest. No torch."""
