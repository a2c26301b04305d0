"""Starting processes, here or through SLURM. Nothing here imports torch."""
