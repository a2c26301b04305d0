"""The processes of a run, and how they exchange values."""

import atexit
import functools
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from runner.config.schema import GuardSection, TrainSection
from runner.distributed import deepspeed_internals
from runner.runtime import environment, network
from runner.runtime.errors import InputError, RunError

T = TypeVar("T")
_MOST_FOR_A_RING = 2  # processes. gloo's all-reduce takes 2(N - 1) hops in series
_TEAM = 4  # a message takes less time than a hop, so teams of four beat pairs
_SUM_TAG, _COLLECT_TAG = 7411, 7412  # so that a message of the user's own is never taken for one of these


class Round(NamedTuple):
    """One hop of a sum over the processes, as one of them takes part in it."""

    targets: Sequence[int]  # that are sent this process's totals
    terms: Sequence[int]  # whose totals, added in this order, become this process's. It may be among them


def rounds(rank: int, size: int) -> Iterator[Round]:
    """One process's part in a sum that takes logarithmically many hops, in each of which small teams swap totals.

    A team adds the same numbers in the same order, so all processes end with the same bits. Those beyond the largest
    power of two hand their values to a partner first, and get the result from it last.
    """
    teamed = 1 << (size.bit_length() - 1)
    if rank >= teamed:
        yield Round([rank - teamed], [rank - teamed])
        return
    extra = [rank + teamed] if rank + teamed < size else []
    if extra:
        yield Round([], [rank, *extra])
    stride = 1
    while stride < teamed:
        span = min(stride * _TEAM, teamed)
        team = range(rank - rank % span + rank % stride, rank - rank % span + span, stride)
        yield Round([other for other in team if other != rank], team)
        stride = span
    if extra:
        yield Round(extra, [rank])


class World:
    """This process's place among the others, and the collectives that all of them call together.

    Host values go over gloo even on GPUs, because reading what NCCL reduced would wait for the device.
    """

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, exact: bool = False) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.exact = exact  # whether a result must have the same bits on any number of processes
        self.is_main = rank == 0
        self._host_group: Any = None
        self._names: list[str] = []

    @classmethod
    @contextmanager
    def joined(cls, train: TrainSection, guard: GuardSection, alone: bool = False) -> Iterator["World"]:
        """Join the processes that the launcher started.

        The group of several processes stays open for their next run. One that a single process has opened is closed
        again, since other libraries would take it for a launcher's.
        """
        device = _choose_device(train)
        size = 1 if alone else process_count()
        if size == 1 and train.strategy == "ddp":
            yield cls(device, exact=train.exact)
            return
        # A process that waits for a slow save must outlast the watchdog, which knows more than a timeout does.
        timeout = timedelta(seconds=2 * max(guard.grace_seconds, guard.hang_seconds or 0, 900))
        if size > 1 and not (dist.is_initialized() and dist.get_backend() == "gloo"):
            network.choose_gloo_interface(_from_last_rank)
        with ExitStack() as stack:
            if not dist.is_initialized():
                backend = "nccl" if device.type == "cuda" and not environment.shares_gpu() else "gloo"
                store = _store() if size > 1 else dist.HashStore()
                dist.init_process_group(backend, store=store, rank=environment.rank(), world_size=size, timeout=timeout)
                if size > 1:
                    atexit.register(_close_group)
                else:
                    stack.callback(_close_group)
            world = cls(device, dist.get_rank(), dist.get_world_size(), train.exact)
            if world.size > 1 and dist.get_backend() != "gloo":
                world._host_group = dist.new_group(backend="gloo", timeout=timeout)
            if environment.is_srun_run() and dist.get_backend() == "nccl":
                check_own_gpus(world.gather(str(torch.cuda.get_device_properties(device).uuid)))
            yield world

    def sum(self, values: list[float]) -> list[float]:
        if self.size == 1:
            return values
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size <= _MOST_FOR_A_RING:
            dist.all_reduce(totals, group=self._host_group)
        else:
            for hop in rounds(self.rank, self.size):
                totals = self._swap(totals, hop)
        return totals.numpy().tolist()  # type: ignore[no-any-return]

    def _swap(self, totals: torch.Tensor, hop: Round) -> torch.Tensor:
        group: Any = self._host_group or dist.group.WORLD
        terms = [totals if rank == self.rank else torch.empty_like(totals) for rank in hop.terms]
        sources = [(term, rank) for term, rank in zip(terms, hop.terms, strict=True) if rank != self.rank]
        works = [group.recv([term], rank, _SUM_TAG) for term, rank in sources]
        for work in [*works, *(group.send([totals], rank, _SUM_TAG) for rank in hop.targets)]:
            work.wait()
        return functools.reduce(torch.add, terms)

    def total(self, terms: list[float]) -> float:
        """The sum of all processes' terms. In an exact run, it does not depend on which process has which."""
        if self.exact:
            return sum(sorted(term for own in self.gather(terms) for term in own))
        return self.sum([sum(terms)])[0]

    def sum_named(self, values: Mapping[str, float]) -> dict[str, float]:
        """Sums by name, where a process may lack any name. It takes one collective, unless a name is new."""
        if self.size == 1:
            return dict(values)
        unseen = [name for name in values if name not in self._names]
        *totals, any_unseen = self.sum([*(values.get(name, 0.0) for name in self._names), len(unseen)])
        if any_unseen:
            self._names += dict.fromkeys(name for names in self.gather(unseen) for name in names)
            return self.sum_named(values)
        return dict(zip(self._names, totals, strict=True))

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def collect(self, value: T) -> list[T]:
        """All processes' values on rank zero, and none elsewhere. One thread may be in it beside other collectives."""
        if self.size == 1:
            return [value]
        group: Any = self._host_group or dist.group.WORLD
        if not self.is_main:
            message = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
            for tensor in (torch.tensor([len(message)]), message):
                group.send([tensor], 0, _COLLECT_TAG).wait()
            return []
        values = [value]
        for rank in range(1, self.size):
            group.recv([length := torch.tensor([0])], rank, _COLLECT_TAG).wait()
            group.recv([message := torch.empty(int(length), dtype=torch.uint8)], rank, _COLLECT_TAG).wait()
            values.append(pickle.loads(message.numpy().data))
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source, group=self._host_group)
        return box[0]

    def from_rank_zero(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of rank zero's tensor, on this process's device."""
        copy = tensor.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        dist.broadcast(copy.view(-1).view(torch.uint8), 0)
        return copy

    def concatenated(self, part: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
        """All processes' parts, or a group's, joined along the first dimension. They have one shape and device type."""
        parts = part.new_empty(group.size() if group else self.size, *part.shape)
        dist.all_gather(list(parts), part, group)
        return parts.flatten(0, 1)

    def on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on rank zero. Every process gets its result, or raises its `RunError`."""
        outcome: Any = None
        try:
            outcome = function() if self.is_main else None
        except RunError as error:
            outcome = error
        if isinstance(outcome := self.broadcast(outcome), RunError):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def barrier(self) -> None:
        self.sum([0.0])


def process_count() -> int:
    """How many processes the launcher started, also before they have joined."""
    return dist.get_world_size() if dist.is_initialized() else environment.world_size()


def first_to_fail() -> bool:
    """Whether no other process has asked before. One failure makes the others fail too, with less to say."""
    try:
        return process_count() == 1 or _store().add("failures", 1) == 1
    except dist.DistError:  # the store went down with the process that failed first
        return False


def _close_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        deepspeed_internals.forget_process_group()


def _from_last_rank(text: str) -> str:
    """The last process's text, before there is a gloo group to carry it. Collective."""
    box, last = [text], process_count() - 1
    if dist.is_initialized():
        dist.broadcast_object_list(box, last)
        return box[0]
    if environment.rank() == last:
        _store().set("last rank", text)
    return str(_store().get("last rank").decode())


@functools.cache
def _store() -> Any:
    store, _, _ = next(dist.rendezvous("env://"))
    # Without the prefix, restarted processes read the last attempt's addresses.
    return dist.PrefixStore(f"lockstep/{environment.restart_count()}", store)


def check_own_gpus(uuids: Sequence[str]) -> None:
    """Refuse tasks that share a GPU. Their indices do not tell, since SLURM may number each task's GPUs from 0."""
    for rank, uuid in enumerate(uuids):
        if (first := uuids.index(uuid)) != rank:
            raise InputError(
                f"srun's tasks {first} and {rank} have the same GPU, and each needs its own. "
                "Ask for as many GPUs on each node as tasks, or set train.device=cpu."
            )


def _choose_device(train: TrainSection) -> torch.device:
    if train.device == "cpu" or (train.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if environment.is_srun_run() and (shown := torch.cuda.device_count()):
        # SLURM may show a task only its own GPU. DeepSpeed, too, takes this variable for the GPU's index.
        os.environ["LOCAL_RANK"] = str(environment.local_rank() % shown)
    index = 0 if environment.shares_gpu() else environment.local_rank()
    if index >= (visible := torch.cuda.device_count()):
        raise InputError(
            f"Each process needs a GPU of its own, and this machine shows {visible}. "
            "Start fewer processes, or set train.device=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
