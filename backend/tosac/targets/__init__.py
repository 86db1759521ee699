"""The devices that tosac compiles for, and their own compilers."""
