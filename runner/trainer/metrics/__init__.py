"""Means over micro-batches and processes, and the lines that are logged."""
