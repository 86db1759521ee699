"""ONNX files, read by the onnx package."""

from tosac.frontend.capture.files.tape import Operators

# An attribute is passed by its name, so a parameter serves both the opsets where it is an input and those before.
# The parameters `opset` and `outputs` get the file's version and the number of the node's results.
OPERATORS = Operators()
