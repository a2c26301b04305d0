"""The processes of a run, and how they exchange values."""

import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from runner.config.schema import ParallelSection
from runner.parallel.mesh import Mesh
from runner.runtime.errors import RunError

T = TypeVar("T")
_MOST_FOR_A_RING = 2  # processes. gloo's all-reduce takes 2(N - 1) hops in series
_TEAM_SIZE = 4  # a message takes less time than a hop, so teams of four beat pairs
# Tags keep a message of the user's own from being taken for one of these.
_SUM_TAG = 7411
_COLLECT_TAG = 7412


@dataclass(frozen=True)
class Axis:
    """Processes that share one job, such as a batch, and the collectives on their devices' tensors.

    Args:
        rank: This process's place among them.
        size: How many they are.
        group: Their process group. None stands for all processes of the run.
        stride: How far apart their ranks in the run are.
    """

    rank: int
    size: int
    group: dist.ProcessGroup | None = None
    stride: int = 1

    @classmethod
    def of(cls, group: dist.ProcessGroup, stride: int = 1) -> "Axis":
        return cls(group.rank(), group.size(), group, stride)

    def all_reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> None:
        """Replace `tensor` with the sum of all these processes' tensors, or with what another operation gives."""
        if self.size > 1:
            dist.all_reduce(tensor, operation, group=self.group)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Replace `tensor` with that of the process whose rank on this axis is `source`."""
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=source)

    def concatenate(self, part: Tensor) -> Tensor:
        """Return these processes' parts, which all have one shape, joined along the first dimension."""
        if self.size == 1:
            return part.clone()
        parts = part.new_empty(self.size, *part.shape)
        dist.all_gather(list(parts), part, self.group)
        return parts.flatten(0, 1)


class World:
    """This process's place among all processes of a run, and the collectives on Python values.

    `rank` and `size` count processes. Every method is collective. Without `train.parallel`, the axes `data` and
    `replicas` both have all processes. With it, a team of `context` times `tensor` processes in a row shares each
    micro-batch.

    Args:
        device: This process's.
        rank: Its number, from 0.
        size: The number of processes.
        exact: Whether a result must have the same bits on any number of processes.
        host_group: A gloo group of all processes, if the default group is NCCL's. Python values never go over NCCL,
            because reading what it has reduced would wait for the device.

    Attributes:
        data: The processes among which a batch is split, one of each team.
        replicas: Those that hold the same weights, and add up their gradients: `data` times `context`.
        tensor: Those that split each layer.
        context: Those that split each sequence.
        expert: Those of the replicas that split each layer's experts.
        expert_replicas: Those that hold the same experts.
        mesh: What a task's `parallelize` is given, under `train.parallel`.
    """

    def __init__(
        self,
        device: torch.device,
        rank: int = 0,
        size: int = 1,
        exact: bool = False,
        host_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.device = device
        self.rank = rank
        self.size = size
        self.is_main = rank == 0
        self.exact = exact
        self.data = Axis(rank, size)
        self.replicas = self.data
        self.expert_replicas = self.data
        self.tensor = Axis(0, 1)
        self.context = Axis(0, 1)
        self.expert = Axis(0, 1)
        self.mesh: Mesh | None = None
        self._host_group = host_group
        self._summed_names: list[str] = []

    def arrange(self, parallel: ParallelSection) -> None:
        """Set the axes and the mesh as `train.parallel` says."""
        if parallel.least_processes == 1:
            return
        tensor = parallel.tensor
        by_team = self.device_mesh(data=-1, context=parallel.context, tensor=tensor)
        by_expert = self.device_mesh(expert_replicas=-1, expert=parallel.expert, tensor=tensor)
        self.data = Axis.of(by_team.get_group("data"), parallel.team_size)
        self.context = Axis.of(by_team.get_group("context"), tensor)
        self.tensor = Axis.of(by_team.get_group("tensor"))
        self.replicas = Axis.of(self.device_mesh(replicas=-1, tensor=tensor).get_group("replicas"), tensor)
        self.expert = Axis.of(by_expert.get_group("expert"), tensor)
        self.expert_replicas = Axis.of(by_expert.get_group("expert_replicas"), tensor * parallel.expert)
        self.mesh = Mesh(tensor=by_team["tensor"], context=by_team["context"], expert=by_expert["expert"])

    def device_mesh(self, **sizes: int) -> DeviceMesh:
        """Return all processes as a mesh with these dimensions, the innermost last. One size may be -1."""
        shape = torch.empty(self.size, device="meta").view(*sizes.values()).shape
        return _device_mesh(dist.group.WORLD, self.device.type, tuple(shape), tuple(sizes))

    @property
    def leads_team(self) -> bool:
        """Whether this process speaks for those that share its micro-batches. Not collective."""
        return self.rank % self.data.stride == 0

    def sum(self, values: list[float]) -> list[float]:
        """Return, for each place in `values`, the sum over the processes."""
        if self.size == 1:
            return values
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size <= _MOST_FOR_A_RING:
            dist.all_reduce(totals, group=self._host_group)
        else:
            for hop in hops(self.rank, self.size):
                totals = self._swap(totals, hop)
        return totals.numpy().tolist()  # type: ignore[no-any-return]

    def _swap(self, totals: Tensor, hop: "Hop") -> Tensor:
        group: Any = self._host_group or dist.group.WORLD
        terms = []
        transfers = []
        for rank in hop.terms:
            if rank == self.rank:
                terms.append(totals)
            else:
                terms.append(torch.empty_like(totals))
                transfers.append(group.recv([terms[-1]], rank, _SUM_TAG))
        for rank in hop.targets:
            transfers.append(group.send([totals], rank, _SUM_TAG))
        for transfer in transfers:
            transfer.wait()
        return functools.reduce(torch.add, terms)

    def total(self, terms: list[float]) -> float:
        """Return the sum of all processes' terms. In an exact run, it does not depend on which process has which."""
        if self.exact:
            return sum(sorted(term for terms_of_rank in self.gather(terms) for term in terms_of_rank))
        return self.sum([sum(terms)])[0]

    def sum_named(self, values: Mapping[str, float]) -> dict[str, float]:
        """Return the sums by name, where a process may lack any name. It takes one collective, unless a name is new."""
        if self.size == 1:
            return dict(values)
        known = [values.get(name, 0.0) for name in self._summed_names]
        new_names = [name for name in values if name not in self._summed_names]
        *totals, any_new = self.sum([*known, len(new_names)])
        if any_new:
            self._summed_names += dict.fromkeys(name for names in self.gather(new_names) for name in names)
            return self.sum_named(values)
        return dict(zip(self._summed_names, totals, strict=True))

    def gather(self, value: T) -> list[T]:
        """Return all processes' values, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def collect(self, value: T) -> list[T]:
        """Return all processes' values on rank zero, and none elsewhere.

        One thread may be in this call while another makes other collectives.
        """
        if self.size == 1:
            return [value]
        group: Any = self._host_group or dist.group.WORLD
        if not self.is_main:
            message = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
            group.send([torch.tensor([len(message)])], 0, _COLLECT_TAG).wait()
            group.send([message], 0, _COLLECT_TAG).wait()
            return []
        values = [value]
        for rank in range(1, self.size):
            length = torch.tensor([0])
            group.recv([length], rank, _COLLECT_TAG).wait()
            message = torch.empty(int(length), dtype=torch.uint8)
            group.recv([message], rank, _COLLECT_TAG).wait()
            values.append(pickle.loads(message.numpy().data))
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        """Return the value of the process whose rank is `source`."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source, group=self._host_group)
        return box[0]

    def from_rank_zero(self, tensor: Tensor) -> Tensor:
        """Return a copy of rank zero's tensor, on this process's device."""
        return self.from_first(tensor, Axis(self.rank, self.size))

    def from_first(self, tensor: Tensor, *axes: Axis) -> Tensor:
        """Return a copy of the tensor of the process that is first on all these axes, on this process's device."""
        copy = tensor.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        for axis in axes:
            axis.broadcast(copy.view(-1).view(torch.uint8), 0)
        return copy

    def on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on rank zero. Every process gets its result, or raises its `RunError`."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = function()
            except RunError as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, RunError):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def barrier(self) -> None:
        """Wait for all processes."""
        self.sum([0.0])


@functools.cache
def _device_mesh(processes: object, device_type: str, shape: tuple[int, ...], names: tuple[str, ...]) -> DeviceMesh:
    """Make a mesh. It is kept for these `processes`' next run, since each new group opens connections of its own."""
    return init_device_mesh(device_type, shape, mesh_dim_names=names)


class Hop(NamedTuple):
    """One exchange in a sum over the processes, as one of them takes part in it."""

    targets: Sequence[int]  # the ranks that are sent this process's totals
    terms: Sequence[int]  # the ranks whose totals, added in this order, become this process's. It may be among them


def hops(rank: int, size: int) -> Iterator[Hop]:
    """Yield one process's part in a sum that takes logarithmically many hops, in each of which small teams swap totals.

    A team adds the same numbers in the same order, so all processes end with the same bits. Those beyond the largest
    power of two hand their values to a partner first, and get the result from it last.
    """
    in_teams = 1 << (size.bit_length() - 1)
    if rank >= in_teams:
        yield Hop([rank - in_teams], [rank - in_teams])
        return
    partner = rank + in_teams
    if partner < size:
        yield Hop([], [rank, partner])
    stride = 1
    while stride < in_teams:
        span = min(stride * _TEAM_SIZE, in_teams)
        start = rank - rank % span
        team = range(start + rank % stride, start + span, stride)
        yield Hop([other for other in team if other != rank], team)
        stride = span
    if partner < size:
        yield Hop([partner], [rank])
