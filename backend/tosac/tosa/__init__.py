"""Lowering the mid IR to TOSA."""
