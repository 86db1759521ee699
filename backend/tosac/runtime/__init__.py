"""Compiled models on the host: running, saving and loading them."""
