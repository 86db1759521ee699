"""Capturing a program, and importing it. Nothing outside this package and the adapters knows FX."""
