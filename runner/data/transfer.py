"""From the host to the GPU, without making either wait."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.data.batch import Batch
from runner.data.nested import map_leaves, moved, tensors_in


def copy_to_gpu(batch: Batch, copies: torch.cuda.Stream) -> None:
    """The host runs ahead of the GPU, so on a stream of their own these copies overlap the step before."""
    device = copies.device
    compute = torch.cuda.current_stream(device)
    with torch.cuda.stream(copies):
        for micro in batch.micro_batches:
            micro.data = map_leaves(partial(_pinned_copy, device=device), micro.data)
            for tensor in tensors_in(micro.data):
                if tensor.is_cuda and not tensor.is_sparse:
                    tensor.record_stream(compute)
    compute.wait_stream(copies)
    for micro in batch.micro_batches:  # objects hide their tensors, so they move on the compute stream
        micro.data = moved(micro.data, device)


def _pinned_copy(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, Tensor) and leaf.is_cpu and not leaf.is_sparse:
        return leaf.contiguous().pin_memory().to(device, non_blocking=True)
    return leaf
