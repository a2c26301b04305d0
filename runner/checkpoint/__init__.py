"""Checkpoints on disk, in one format for every strategy. docs/checkpoints.md describes it."""
