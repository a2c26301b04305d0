"""What every other folder stands on: the run folder, its lock, stop requests, errors, seeds and the console."""
