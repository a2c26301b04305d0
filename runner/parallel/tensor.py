"""What tensor parallelism needs besides torch's styles: fused layers, the vocabulary, and layers within a head."""

from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn import functional

from runner.tasks.losses import SplitOutputLayer

FUSED_PARTS = "fused_parts"  # the attribute of a parameter whose rows were reordered, so that a shard has of each part


def split_fused_linear(layer: nn.Linear, parts: int, mesh: DeviceMesh) -> None:
    """Split a layer as `ColwiseParallel` does, if it is several layers in one, such as query, key and value.

    Each process gets its share of each of those `parts`.
    """
    for key, whole in list(layer.named_parameters()):
        by_process = whole.detach().unflatten(0, (parts, mesh.size(), -1)).transpose(0, 1)
        layer.register_parameter(key, nn.Parameter(by_process.flatten(0, 2)))
    parallelize_module(layer, mesh, ColwiseParallel())
    for parameter in layer.parameters():
        setattr(parameter, FUSED_PARTS, parts)


def split_vocabulary(embedding: nn.Embedding, head: nn.Linear, mesh: DeviceMesh) -> None:
    """Give each process a share of the words, in both layers. A vocabulary that does not divide is left whole.

    `runner.tasks.linear_cross_entropy` then never joins the logits.
    """
    if embedding.num_embeddings % mesh.size() or head.out_features % mesh.size():
        return
    for layer in (embedding, head):
        for name, whole in list(layer.named_parameters()):
            layer.register_parameter(name, nn.Parameter(distribute_tensor(whole.detach(), mesh, [Shard(0)])))
    head.__class__ = SplitOutputLayer
    kind = type(embedding)
    # A subclass, such as one that scales the vectors, keeps its own `forward`, which calls the new one.
    bases = (_SplitEmbedding,) if kind is nn.Embedding else (kind, _SplitEmbedding)
    embedding.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})


class _SplitEmbedding(nn.Embedding):
    """torch's `RowwiseParallel` would wait for the device, and make a gradient for the whole table."""

    def forward(self, tokens: Tensor) -> Tensor:
        weight: Any = self.weight
        words = weight.to_local()
        first = weight.device_mesh.get_local_rank() * len(words)
        is_word = (tokens >= 0) & (tokens < len(weight))  # any other must fail, as it does on one process
        is_foreign = is_word & ((tokens < first) | (tokens >= first + len(words)))
        has_padding = self.padding_idx is not None and first <= self.padding_idx < first + len(words)
        padding = (self.padding_idx or 0) - first if has_padding else None
        vectors = functional.embedding((tokens - first).masked_fill(is_foreign, 0), words, padding)
        own = vectors.masked_fill(is_foreign[..., None], 0)
        return DTensor.from_local(own, weight.device_mesh, [Partial()], run_check=False).full_tensor()


def sum_gradients(module: nn.Module, mesh: DeviceMesh) -> None:
    """Add up the gradients of a layer that stays whole but sees only this process's heads, such as a query's norm."""
    for parameter in module.parameters():
        was_trainable = parameter.requires_grad
        parameter.requires_grad_(True).register_hook(partial(_summed, mesh))
        parameter.requires_grad_(was_trainable)


def _summed(mesh: DeviceMesh, gradient: Tensor) -> Tensor:
    total = gradient.clone().contiguous()
    dist.all_reduce(total, group=mesh.get_group())
    return total
