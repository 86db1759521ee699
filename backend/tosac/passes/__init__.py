"""Passes over the mid IR. Each takes a graph and returns a new one."""
