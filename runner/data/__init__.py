"""From a dataset, a stream or a loader to the micro-batches of this process."""
