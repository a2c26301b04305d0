"""The run folder: its files and its lock. Nothing here imports torch."""
