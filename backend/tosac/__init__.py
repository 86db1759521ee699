"""Compile PyTorch models for small NPUs."""
