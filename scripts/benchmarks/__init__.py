"""The parts of benchmark.py. A module that a baseline imports must not import tosac."""
