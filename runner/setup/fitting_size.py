"""`data.micro_batch_size: auto`: the largest size that fits, found by training a throwaway copy of the run.

A process that ran out of memory would leave the others in a collective. So a size is tried only if the sizes before it
show that it fits: what a micro-batch adds to the memory grows at most in proportion to its size.
"""

import copy
import gc
import itertools
import math
from contextlib import ExitStack, closing
from dataclasses import replace

import torch
from torch import Tensor

from runner.config.schema import Config
from runner.data.batch import Batch, MicroBatch, ceil_div
from runner.data.nested import tensors_in
from runner.distributed.objective import Forward
from runner.distributed.observer import Observer
from runner.distributed.world import World
from runner.runtime import console
from runner.runtime.clock import Clock
from runner.runtime.errors import InputError
from runner.runtime.events import Event
from runner.runtime.process import USABLE_GPU_MEMORY
from runner.runtime.torch_internals import BatchNorm
from runner.setup.build import BuiltRun, build_run
from runner.setup.folder import LockedRunFolder
from runner.setup.listeners import attach_only_users
from runner.setup.loaders import Loaders
from runner.setup.objects import GivenObjects

_BATCHES_SEEN = 4  # of which the largest micro-batches are tried


def fitting_size(config: Config, given: GivenObjects, world: World, locked: LockedRunFolder) -> int | None:
    """Return the size for a new run, or None for a process's share of a batch. Collective."""
    if world.device.type != "cuda":
        console.say("On a CPU, data.micro_batch_size=auto gives each process its share of a batch in one piece.")
        return None
    with ExitStack() as undo:
        built = build_run(_for_trials(config), _copy_of(given), world, locked, Clock(), undo)
        try:
            size = _search(built) if built.data.micro_batch_size else None
        except Exception as error:
            error.add_note(
                "data.micro_batch_size=auto was trying sizes, without callbacks. Give a number to avoid that."
            )
            raise
        del built
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return size


def _for_trials(config: Config) -> Config:
    """Return the config of a run that needs as much memory as this one ever will, and has no other effect."""
    frozen_for_good = [part.model_dump() for part in config.train.freeze if not (part.until_step or part.until_epoch)]
    changes = {"data.micro_batch_size": None, "data.workers": 0, "train.freeze": frozen_for_good}
    changes["data.batch_schedule"] = []
    return config.replacing(changes | {"train.compile": False, "train.skip_steps": [], "callbacks": []})


def _copy_of(given: GivenObjects) -> GivenObjects:
    """Return the objects with copies of those that training changes."""
    is_read_by_index = given.train is None or hasattr(type(given.train), "__getitem__")
    is_stream = not is_read_by_index or isinstance(given.train, torch.utils.data.IterableDataset)
    try:
        task, optimizer, scheduler, stream = copy.deepcopy(
            (given.task, given.optimizer, given.scheduler, given.train if is_stream else None)
        )
    except Exception as error:
        raise InputError(
            "data.micro_batch_size=auto tries sizes on a copy of the task and the data that were handed to fit, and "
            f"they cannot be copied: {error}. Name them in the config, or give a size."
        ) from None
    train = stream if is_stream else given.train
    return replace(given, task=task, optimizer=optimizer, scheduler=scheduler, train=train, callbacks=())


def _search(built: BuiltRun) -> int:
    trainer = built.trainer
    world = trainer.world
    share = built.data.micro_batch_size
    assert share
    attach_only_users(built)
    trainer.begin()
    trainer.events.fire(Event.BEFORE_EPOCH)
    meter = _Meter()
    trainer.state.engine.observers.append(meter)

    # Any other size cuts a share as one of these does.
    sizes = sorted({ceil_div(share, rounds) for rounds in range(1, share + 1)})
    if share > 1 and any(isinstance(module, BatchNorm) for module in trainer.state.task.modules()):
        sizes.remove(1)
    size = sizes[0]
    _train_once(built, size)  # which makes the optimizers' state
    fitting = size
    while True:
        meter.reset()
        _train_once(built, size)
        capacity = _capacity()
        fits = all(world.gather(meter.peak() <= USABLE_GPU_MEMORY * capacity))
        if fits:
            fitting = size
            sizes = [larger for larger in sizes if larger > size]
        else:
            sizes = [smaller for smaller in sizes if smaller < size]
        safe_size = min(world.gather(size * meter.room_to_grow(capacity))) if fits else size
        safe = [candidate for candidate in sizes if candidate <= safe_size]
        if not safe:
            console.say(f"Micro-batches of {fitting} are the largest that fit, and the run keeps that size.")
            return fitting
        size = safe[-1] if fits else safe[len(safe) // 2]


def _train_once(built: BuiltRun, size: int) -> None:
    """Make one step on this process's two largest micro-batches of this size at the start of the data. Collective."""
    trainer = built.trainer
    settings = trainer.config.data.model_copy(update={"micro_batch_size": size})
    loader = Loaders(settings, trainer.config.seed, built.data.objects, trainer.world).training()
    with closing(loader.one_epoch()) as batches:
        seen = list(itertools.islice(batches, _BATCHES_SEEN))
    rounds = min(2, seen[0].rounds)
    largest = sorted((micro for batch in seen for micro in batch.micro_batches), key=_bytes_of)[-rounds:]
    axis = trainer.world.data
    numbered = [
        replace(micro, index=number * axis.size + axis.rank, round=number) for number, micro in enumerate(largest)
    ]
    batch = Batch(numbered, seen[0].samples, rounds, seen[0].data_epoch, seen[0].cursor)
    trainer.batch.begin(batch)
    trainer.events.fire(Event.BEFORE_STEP)
    trainer.train_step.run(trainer.batch.after_handlers())


def _bytes_of(micro: MicroBatch) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(micro.data))


def _capacity() -> float:
    """Return the bytes that torch may hold on this device, beside what other programs and libraries do."""
    free, total = torch.cuda.mem_get_info()
    return min(free + torch.cuda.memory_reserved(), total * torch.cuda.get_per_process_memory_fraction())


class _Meter(Observer):
    """Measures a step's peak, and what its last micro-batch adds. That one finds the gradients already there."""

    def __init__(self) -> None:
        self._earlier_peak = 0
        self._before = 0
        self._added = 0

    def reset(self) -> None:
        self._earlier_peak = 0
        self._added = 0
        torch.cuda.reset_peak_memory_stats()

    def wrap_forward(self, micro: MicroBatch, function: Forward) -> Forward:
        self._earlier_peak = self.peak()
        self._before = torch.cuda.memory_allocated() - 2 * _bytes_of(micro)  # the next one may be there too
        torch.cuda.reset_peak_memory_stats()
        return function

    def backward_done(self, micro: MicroBatch, loss: Tensor, factor: float, loss_scale: Tensor | None) -> None:
        self._added = torch.cuda.max_memory_allocated() - self._before

    def peak(self) -> int:
        return max(self._earlier_peak, torch.cuda.max_memory_allocated())

    def room_to_grow(self, capacity: float) -> float:
        """Return by what factor the micro-batches can grow for certain. Half of the margin is kept."""
        room = capacity * (1 + USABLE_GPU_MEMORY) / 2 - self._before
        return room / self._added if self._added else math.inf
