"""Post-training quantization of the mid IR."""
