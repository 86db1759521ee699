"""TFLite files, read by LiteRT's schema."""

from tosac.frontend.capture.files.tape import Operators

# They work on reals, with the channels last. The parameter `o` gets the operator's options.
OPERATORS = Operators()
