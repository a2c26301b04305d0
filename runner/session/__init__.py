"""One launch of a run: building its parts from the config, and seeing it through."""
