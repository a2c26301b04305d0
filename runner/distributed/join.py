"""Joining the processes that a launcher has started, each on its own device."""

import atexit
import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from runner.config.schema import GuardSection, TrainSection
from runner.config.strategies import traits_of
from runner.distributed import deepspeed_internals
from runner.distributed.world import World
from runner.runtime import environment, network
from runner.runtime.errors import InputError


@contextmanager
def join_processes(train: TrainSection, guard: GuardSection, alone: bool = False) -> Iterator[World]:
    """Give the `World` of the processes that the launcher started, or of this one `alone`. Collective.

    The group of several processes stays open for their next run. A group that a single process has opened is closed
    again, since other libraries would take it for a launcher's.
    """
    device = _choose_device(train)
    size = 1 if alone else process_count()
    if size == 1 and not traits_of(train.strategy).shards_optimizer:
        yield World(device, exact=train.exact)
        return

    # A process that waits for a slow save must outlast the watchdog, which knows more than a timeout does.
    hang_seconds = guard.hang_seconds if isinstance(guard.hang_seconds, float) else 0
    timeout = timedelta(seconds=2 * max(guard.grace_seconds, hang_seconds, 900))
    if size > 1 and not (dist.is_initialized() and dist.get_backend() == "gloo"):
        network.choose_gloo_interface(_text_of_last_rank)
    with ExitStack() as stack:
        if not dist.is_initialized():
            backend = "nccl" if device.type == "cuda" and not environment.shares_gpu() else "gloo"
            store = _store() if size > 1 else dist.HashStore()
            dist.init_process_group(backend, store=store, rank=environment.rank(), world_size=size, timeout=timeout)
            if size > 1:
                atexit.register(_close_group)
            else:
                stack.callback(_close_group)
        host_group = None
        if dist.get_world_size() > 1 and dist.get_backend() != "gloo":
            host_group = dist.new_group(backend="gloo", timeout=timeout)
        world = World(device, dist.get_rank(), dist.get_world_size(), train.exact, host_group)
        world.arrange(train.parallel)
        if environment.is_srun_run() and dist.get_backend() == "nccl":
            check_own_gpus(world.gather(str(torch.cuda.get_device_properties(device).uuid)))
        yield world


def process_count() -> int:
    """Return how many processes the launcher started, also before they have joined."""
    return dist.get_world_size() if dist.is_initialized() else environment.world_size()


def first_to_fail() -> bool:
    """Return whether no other process has asked before. One failure makes the others fail too, with less to say."""
    try:
        return process_count() == 1 or _store().add("failures", 1) == 1
    except dist.DistError:  # the store went down with the process that failed first
        return False


def check_own_gpus(uuids: Sequence[str]) -> None:
    """Refuse tasks that share a GPU. Their indices do not tell, since SLURM may number each task's GPUs from 0."""
    for rank, uuid in enumerate(uuids):
        first = uuids.index(uuid)
        if first != rank:
            raise InputError(
                f"srun's tasks {first} and {rank} have the same GPU, and each needs its own. "
                "Ask for as many GPUs on each node as tasks, or set train.device=cpu."
            )


def _choose_device(train: TrainSection) -> torch.device:
    if train.device == "cpu" or (train.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    if environment.is_srun_run() and visible:
        # SLURM may show a task only its own GPU. DeepSpeed, too, takes this variable for the GPU's index.
        os.environ["LOCAL_RANK"] = str(environment.local_rank() % visible)
    index = 0 if environment.shares_gpu() else environment.local_rank()
    if index >= visible:
        raise InputError(
            f"Each process needs a GPU of its own, and this machine shows {visible}. "
            "Start fewer processes, or set train.device=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _close_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        deepspeed_internals.forget_process_group()


def _text_of_last_rank(text: str) -> str:
    """Return the last process's text, before there is a gloo group to carry it. Collective."""
    last = process_count() - 1
    if dist.is_initialized():
        box = [text]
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
