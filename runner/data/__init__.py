"""Reading data: from a dataset, a stream or a DataLoader to the micro-batches of this process.

A `Sampler` says which samples each batch holds, and which of its micro-batches are this process's. A `Fetcher` reads
and collates them. The two together are a `Source`, which `SourceBuilder` chooses by the kind of data. A `Loader` runs a
source, with or without workers, and weighs the micro-batches. `TrainLoader` adds the run's length and its epochs.
"""
