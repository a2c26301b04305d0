"""One launch of a run, from its assembled parts to a result and an exit status."""
