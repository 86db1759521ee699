"""The one search. Each stage proposes choices from what has been measured, and the objective decides."""
