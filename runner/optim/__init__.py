"""Optimizers, schedules, and the decision whether to apply an update."""
