"""ONNX and .tflite files. Each node becomes PyTorch calls, so that placement and the host work as for a module."""
