"""Lowering mid graphs to TFLite's builtin operators."""
