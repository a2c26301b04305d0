"""What tensor parallelism needs besides torch's styles: fused layers, the vocabulary, and layers within a head."""

from functools import partial

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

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
    for name, whole in list(head.named_parameters()):
        head.register_parameter(name, nn.Parameter(distribute_tensor(whole.detach(), mesh, [Shard(0)])))
    head.__class__ = SplitOutputLayer
    parallelize_module(embedding, mesh, RowwiseParallel(input_layouts=Replicate()))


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
