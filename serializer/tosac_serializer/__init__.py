"""Graphs to bytes and back. Makes no decisions and does not import torch."""
