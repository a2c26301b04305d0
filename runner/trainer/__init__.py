"""One launch of a run, from a config to a result. Start at `trainer.Trainer`."""
