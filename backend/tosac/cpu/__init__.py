"""The CPU as a target: mid operators on plain tensors, lowered to loops in C99, in one arena."""
