"""The parameters that a task's `parallelize` has split.

Each is then held as a plain parameter with this process's piece, so that DDP, FSDP, the exact sum and fused optimizers
work as they do on a smaller model. The task's own code still sees a `DTensor`, made as it reads the attribute.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.optim import Optimizer

from runner.checkpoint.pieces import Pieces
from runner.checkpoint.shards import StoredTensor
from runner.distributed.world import Axis, World
from runner.parallel.experts import IS_STACK_OF_EXPERTS
from runner.parallel.tensor import FUSED_PARTS
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import plain_name, registries
from runner.tasks.task import members_of


class Split(NamedTuple):
    """How one parameter is split over the `tensor` or the `expert` axis."""

    whole_shape: torch.Size
    piece_shape: torch.Size
    pieces: Pieces
    axis: Axis

    def piece_of(self, whole: Tensor) -> Tensor:
        """Return this process's piece of a tensor of the whole shape. If that is unread, so is the piece."""
        if isinstance(whole, StoredTensor):
            read = functools.partial(self.pieces.read_piece, whole.read_into, self.axis.rank)
            return StoredTensor.of(self.piece_shape, whole.dtype, read)
        return self.pieces.take(whole, self.axis.rank).reshape(self.piece_shape)

    def gather(self, piece: Tensor) -> Tensor:
        """Return the tensor of which this process has a piece. Collective."""
        return self.pieces.join(self.axis.concatenate(piece.contiguous())).view(self.whole_shape)


def split_task(task: nn.Module, optimizers: Mapping[str, Optimizer], world: World) -> dict[str, Split]:
    """Have the task split itself over the world's mesh, if there is one. Return the splits by name. Collective."""
    if world.mesh is None:
        return {}
    parallelize = members_of(task).parallelize
    assert parallelize
    places = list(_places(task))
    names = {parameter: plain_name(name) for name, parameter in task.named_parameters()}
    buffers = [(registries(module)[1], dict(module.named_buffers(recurse=False))) for module in task.modules()]
    world.mesh.read = frozenset()
    parallelize(world.mesh)
    for kind, mesh in world.mesh.items():
        if mesh.size() > 1 and kind not in world.mesh.read:
            raise InputError(
                f'train.parallel.{kind} would do nothing, since parallelize does not use mesh["{kind}"]. Set it to 1.'
            )
    for registry, originals in buffers:  # torch's styles wrap a module's buffers too
        registry.update({key: buffer for key, buffer in originals.items() if _is_replicated(registry[key])})

    splits: dict[nn.Parameter, Split | None] = {}
    pieces: dict[nn.Parameter, Tensor] = {}
    views: dict[nn.Module, dict[str, _View]] = {}
    for module, key, original in places:
        registry, _, _ = registries(module)
        split, piece = _split_of(registry[key], names[original], world)
        if splits.setdefault(original, split) != split:
            raise InputError(f"parallelize has split {names[original]} in two ways, and it is tied. Split both alike.")
        if isinstance(registry[key], DTensor):
            views.setdefault(module, {})[key] = _View.of(key, registry[key])
        pieces[original] = piece
        # The optimizers, the ties and the hooks all refer to the original.
        registry[key] = original
    if set(task.parameters()) != names.keys() or any(isinstance(buffer, DTensor) for buffer in task.buffers()):
        raise InputError("parallelize may split a task's parameters, but not add or remove any, or split a buffer.")

    for original, split in splits.items():
        if split:
            original.data = pieces[original]
            _split_optimizer_state(original, split, optimizers)
    for module, module_views in views.items():
        module.__class__ = _class_with(cast(Any, type(module)), tuple(module_views.items()))
    return {names[parameter]: split for parameter, split in splits.items() if split}


def _places(task: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Yield each module, key and parameter. A tied one comes for each of its places."""
    for module in task.modules():
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            yield module, key, parameter


def _is_replicated(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and all(placement.is_replicate() for placement in tensor.placements)


def _split_of(parameter: Tensor, name: str, world: World) -> tuple[Split | None, Tensor]:
    """Return how a parameter has been split, if it has, and this process's piece."""
    assert world.mesh
    if getattr(parameter, IS_STACK_OF_EXPERTS, False) and world.expert.size > 1:
        split = _split_along(parameter.shape, 0, world.expert)
        return split, split.piece_of(parameter.detach()).clone()
    if not isinstance(parameter, DTensor):
        return None, parameter
    piece = parameter.to_local().detach()
    mesh = parameter.device_mesh
    placement = parameter.placements[0]
    if mesh.size() == 1 or _is_replicated(parameter):
        return None, piece
    if mesh != world.mesh["tensor"] or type(placement) is not Shard:
        raise InputError(
            f"parallelize has placed {name} as {parameter.placements}. Shard a parameter along one dimension on "
            'mesh["tensor"], or use runner.parallel.split_experts.'
        )
    parts = getattr(parameter, FUSED_PARTS, 1)
    world.mesh.check_divides("tensor", parameter.shape[placement.dim] // parts, f"features in {name}")
    return _split_along(parameter.shape, placement.dim, world.tensor, parts), piece


def _split_along(shape: torch.Size, dim: int, axis: Axis, fused_parts: int = 1) -> Split:
    piece_shape = list(shape)
    piece_shape[dim] //= axis.size
    run = shape[dim:].numel() // (axis.size * fused_parts)
    return Split(shape, torch.Size(piece_shape), Pieces(axis.size, run), axis)


def _split_optimizer_state(parameter: nn.Parameter, split: Split, optimizers: Mapping[str, Optimizer]) -> None:
    """Split the state that an optimizer such as Adagrad has made at once."""
    for optimizer in optimizers.values():
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == split.whole_shape:
                state[key] = split.piece_of(value).clone()


@dataclass(frozen=True)
class _View:
    """A module's attribute that shows one of its parameters as the `DTensor` that `parallelize` had made."""

    key: str
    mesh: DeviceMesh
    placements: tuple[Placement, ...]

    @classmethod
    def of(cls, key: str, tensor: DTensor) -> "_View":
        return cls(key, tensor.device_mesh, tuple(tensor.placements))

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self
        parameters, _, _ = registries(module)
        piece = parameters[self.key]
        if isinstance(piece, DTensor):  # FSDP has sharded the piece, and looks for its own parameter here
            return piece
        return DTensor.from_local(piece, self.mesh, self.placements, run_check=False)


@functools.cache
def _class_with(base: Any, views: tuple[tuple[str, _View], ...]) -> Any:
    """Return a subclass with these attributes. It keeps the name, by which a config may know it."""
    return type(base.__name__, (base,), {"__module__": base.__module__, **dict(views)})
