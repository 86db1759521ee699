"""ONNX and .tflite files. Each node becomes PyTorch calls, so that placement and the CPU work as for a module."""
