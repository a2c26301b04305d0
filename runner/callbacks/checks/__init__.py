"""Callbacks that watch a run for faults."""
