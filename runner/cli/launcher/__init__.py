"""Starting a run's processes, on this machine or through SLURM.

`local` starts those of one machine, by way of `elastic`. On a cluster, `submit` queues a batch `script`, which calls
`job`, which calls `lockstep run` on each node. Only `elastic`, a process of its own, imports torch.
"""
