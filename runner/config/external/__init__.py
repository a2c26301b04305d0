"""Translate accelerate's flags and a DeepSpeed JSON into the config's keys."""
