"""Metrics: what a task returns, its means over processes, and the lines that are logged."""
