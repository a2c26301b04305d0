"""What comes before the first step: checking the config, taking the run folder, and building the user's objects."""
