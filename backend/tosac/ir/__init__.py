"""The mid IR: a few dozen operators that the TOSA and TFLite lowerings share."""
