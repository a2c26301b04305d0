"""What a task's `parallelize` can split a model with, besides torch's own `parallelize_module`."""

from runner.parallel.context import attend, joined, mean_over, piece_of, seed_piece
from runner.parallel.experts import split_experts
from runner.parallel.mesh import Mesh
from runner.parallel.tensor import split_fused_linear, split_vocabulary, sum_gradients

__all__ = [
    "Mesh",
    "attend",
    "joined",
    "mean_over",
    "piece_of",
    "seed_piece",
    "split_experts",
    "split_fused_linear",
    "split_vocabulary",
    "sum_gradients",
]
