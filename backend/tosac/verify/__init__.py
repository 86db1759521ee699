"""Whether a compiled model is right, where it loses accuracy, and how to win that back."""
