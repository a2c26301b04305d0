"""Checkpoints: one format for every strategy. docs/checkpoints.md describes it."""
