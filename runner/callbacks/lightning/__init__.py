"""A run's side of `runner.tasks.Lightning`."""
