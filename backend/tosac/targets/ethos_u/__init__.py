"""Arm's Ethos-U NPUs."""
