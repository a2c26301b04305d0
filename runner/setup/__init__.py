"""Everything before the first step: checking the config, locking the run folder, and building the trainer."""
