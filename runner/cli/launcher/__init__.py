"""Starting processes, here or through SLURM. Only `elastic`, a process of its own, imports torch."""
