"""The last moment at which a run's state was whole, kept so that one process can still save it after a fault.

The weights and the optimizers' state change only when the optimizers step, so a mark does not copy them. It copies the
small state that may change before the next mark, and is void once an optimizer has begun to step.
"""

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from runner.checkpoint.shards import Shard
from runner.data.batch import SyncedBatch
from runner.data.shards import ShardSampler, as_of_earlier
from runner.distributed.model.buffers import BufferSnapshot, SharedBuffers
from runner.distributed.objective import Objective
from runner.distributed.observer import Observer
from runner.runtime.clock import Clock
from runner.runtime.collectives import collectives_refused
from runner.runtime.copies import Copier, Deferred, has_same_values, sample_of
from runner.runtime.errors import RunError
from runner.runtime.events import Event, Events
from runner.runtime.torch_internals import plain_name, version_of
from runner.tasks.outputs import Term
from runner.trainer.current_batch import CurrentBatch
from runner.trainer.state import TrainState
from runner.trainer.sync import Request, StepSync

_MOST_MARKS = 16  # that are kept while the host is ahead of a GPU
# Copying the state of every part may take this share of the steps' time, and these seconds besides.
_MOST_SHARE = 0.005
_FREE_SECONDS = 0.5
_MOST_BUFFER_BYTES = 2**22  # that each mark copies
_MID_UPDATE = "the fault came in the middle of an update"


class NoWholeState(Exception):
    """This process holds no state that could be saved. The message says why, as a part of a sentence."""


class Halted(Exception):
    """Ends the training thread's step, since another thread has found a fault and may be saving."""


class _WatchedBuffers:
    """Buffers that are not copied. They are either unchanged, or in the copy that an update makes as it begins."""

    def __init__(self, buffers: SharedBuffers) -> None:
        self._buffers = buffers
        self._versions = self._versions_now()
        self._sample = [sample_of(buffer).clone() for buffer in buffers.by_name().values()]
        self._is_copied = False

    def _versions_now(self) -> list[tuple[int, int]]:
        return [(id(buffer), version_of(buffer)) for buffer in self._buffers.by_name().values()]

    def update_begins(self) -> None:
        self._is_copied = self._versions == self._versions_now()

    def tensors(self) -> dict[str, Tensor]:
        copy = self._buffers.before_update
        return copy.tensors() if self._is_copied and copy else self._buffers.by_name()

    def is_intact(self) -> bool:
        """Return whether `tensors` gives the buffers as they were."""
        has_copy = self._is_copied and self._buffers.before_update is not None
        if not has_copy and self._versions != self._versions_now():
            return False
        samples = [sample_of(tensor) for tensor in self.tensors().values()]
        return len(samples) == len(self._sample) and all(map(has_same_values, self._sample, samples))


@dataclass(slots=True)
class Mark:
    """One moment between two updates. On a GPU, its events tell how far the device has come."""

    progress: dict[str, Any]
    parts: dict[str, Deferred]  # those that may change before the next mark
    has_all_parts: bool
    other_entries: dict[str, Any]  # of the task's `state_dict`, what is neither a parameter nor a buffer
    buffers: BufferSnapshot | None
    large_buffers: _WatchedBuffers | None  # in place of those, where a copy would take too much room
    weights_sample: Tensor
    trained_count: int  # of parameters
    copier: Copier
    reached: torch.cuda.Event | None
    is_over: bool = False  # whether the host has gone on to change the weights
    left: torch.cuda.Event | None = None  # when the device does

    @property
    def position(self) -> list[int]:
        """The step, and how much of what follows it has been done. It is greater for a later mark."""
        return [self.progress["step"], self.progress["announced"] + self.progress["settled"]]


class Marks(Observer):
    """The loop takes marks, and any thread may turn the newest into a checkpoint's entries. Nothing is collective."""

    def __init__(self, state: TrainState, batch: CurrentBatch, sync: StepSync, events: Events, clock: Clock) -> None:
        self._state = state
        self._batch = batch
        self._sync = sync
        self._events = events
        self._clock = clock
        self._sharding = state.engine.sharding
        self._model = state.engine.model
        self._is_on_gpu = state.world.device.type == "cuda"
        self._marks: deque[Mark] = deque(maxlen=_MOST_MARKS if self._is_on_gpu else 1)
        self._why_none = self._sharding.why_saves_together() or "the launch had not begun its steps"
        self.is_enabled = self._sharding.why_saves_together() is None
        self._lock = threading.Lock()
        self._is_halted = False
        self._seconds_spent = 0.0  # on marks with all parts
        # Without handlers, only these parts change before the optimizers step.
        self._changing_parts = ["events", "attributes", *(["strategy"] if state.world.exact else [])]
        self._saved_items: dict[str, Any] = {}  # the task's `state_dict`, with the parameters themselves
        self._listed_for = -1  # the number of trained parameters that it was made with
        self._other_names: list[str] = []
        self._addresses: list[int] | None = None
        self._weight_samples: list[Tensor] = []

    # The training thread

    def take(self, *coming: Event, may_change_all: bool = False) -> None:
        """Mark the state as whole. It `may_change_all` parts before the next mark, or those handlers may that come."""
        if not self.is_enabled:
            return
        needs_all = may_change_all or self._events.has_users_handlers(*coming) or self._events.has_custom_events()
        # A GPU may still be at this mark when the host has gone on, so there a mark should need nothing that is live.
        with_all = (needs_all or self._is_on_gpu) and self._can_afford_all()
        mark = None
        if needs_all and not with_all:
            self._why_none = "the callbacks' state takes too long to copy in every step"
        else:
            mark = self._new_mark(with_all)
        with self._lock:
            if self._is_halted:
                raise Halted
            if mark is None:
                self._marks.clear()
            else:
                self._add(mark)

    def update_begins(self, batch: SyncedBatch, objective: Objective) -> None:
        if self._state.engine.gradients.is_manual:
            self.void()
        with self._lock:
            if self._is_halted:
                raise Halted
            if self._marks and self._marks[-1].large_buffers:
                self._marks[-1].large_buffers.update_begins()

    def optimizers_begin(self, terms: list[Term]) -> None:
        self.void()

    def void(self) -> None:
        """Say that the weights are about to change."""
        with self._lock:
            if self._is_halted:
                raise Halted
            if self._marks and not self._marks[-1].is_over:
                self._marks[-1].is_over = True
                self._marks[-1].left = self._event_now()

    def clear(self) -> None:
        """Drop the marks, since the run is about to load another state."""
        self.void()
        self._marks.clear()
        self._why_none = "the run was going back"

    def _can_afford_all(self) -> bool:
        return self._seconds_spent < _FREE_SECONDS + _MOST_SHARE * self._clock.seconds("steps")

    def _new_mark(self, with_all: bool) -> Mark | None:
        began = perf_counter()
        state = self._state
        copier = Copier(self._marks[-1].copier if self._marks else None)
        trained_count = len(self._model.freezing.joined)
        if trained_count != self._listed_for:
            self._list_saved_items()
        try:
            parts = self._copy_all_parts(copier) if with_all else self._copy_parts(self._changing_parts, copier)
            other_entries = self._copy_other_entries(copier)
        except Exception as error:  # a save would show the mistake, if it is one
            self._why_none = f"the run's state could not be copied ({error})"
            return None
        finally:
            if with_all:
                self._seconds_spent += perf_counter() - began
        are_large = sum(buffer.nbytes for buffer in self._model.buffers.by_name().values()) > _MOST_BUFFER_BYTES
        progress = state.progress.state_dict()
        if self._sync.is_pending(Request.FINISH):
            progress["stopped_early"] = True
        return Mark(
            progress=progress,
            parts=parts,
            has_all_parts=with_all,
            other_entries=other_entries,
            buffers=None if are_large else self._model.buffers.snapshot(),
            large_buffers=_WatchedBuffers(self._model.buffers) if are_large else None,
            weights_sample=self._sample_weights(),
            trained_count=trained_count,
            copier=copier,
            reached=self._event_now(),
        )

    def _copy_parts(self, names: Iterable[str], copier: Copier) -> dict[str, Deferred]:
        return {name: copier.state_of(self._state.parts[name]) for name in names}

    def _copy_all_parts(self, copier: Copier) -> dict[str, Deferred]:
        """Copy every part. A user's `state_dict` must not wait for other processes, which may not be calling it."""
        names = list(self._state.parts)
        users = [name for name in names if name.startswith(("callbacks/", "kept/"))]
        parts = self._copy_parts([name for name in names if name not in users], copier)
        with collectives_refused(RunError) if self._state.world.size > 1 else nullcontext():
            parts |= self._copy_parts(users, copier)
        parts["schedules"] = copier.state_of(self._state.schedules)
        return parts

    def _list_saved_items(self) -> None:
        buffers = {plain_name(name) for name in self._model.buffers.by_name()}
        self._listed_for = len(self._model.freezing.joined)
        self._saved_items = dict(self._sharding.saved_items())
        self._other_names = [
            name
            for name, value in self._saved_items.items()
            if not isinstance(value, nn.Parameter) and name not in buffers
        ]

    def _copy_other_entries(self, copier: Copier) -> dict[str, Any]:
        if not self._other_names:
            return {}
        items = dict(self._sharding.saved_items())
        return {name: copier.copy(items[name]) for name in self._other_names}

    def _sample_weights(self) -> Tensor:
        """Return a few elements of each parameter, which show if a handler or a forward call changes it."""
        parameters = self._model.parameters.values()
        addresses = [parameter.data_ptr() for parameter in parameters if type(parameter) is nn.Parameter]
        if addresses != self._addresses:
            self._addresses = addresses
            self._weight_samples = self._views_of_weights()
        return torch.cat(self._weight_samples)

    def _views_of_weights(self) -> list[Tensor]:
        parts = [self._sharding.local(parameter) for parameter in self._model.parameters.values()]
        return [sample_of(part) for part in parts if type(part) is Tensor and part.layout == torch.strided]

    def _event_now(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self._is_on_gpu else None

    def _add(self, mark: Mark) -> None:
        marks = self._marks
        marks.append(mark)
        while len(marks) > 1 and _has_passed(marks[1].reached):
            marks.popleft()

    # After a fault, in any thread

    def halt(self) -> Mark:
        """Keep the training thread from changing the weights, and return the mark that they are of, or raise."""
        with self._lock:
            self._is_halted = True
        if not self._marks:
            raise NoWholeState(self._why_none)
        reached = [mark for mark in self._marks if _has_passed(mark.reached)]
        if not reached:
            raise NoWholeState(_MID_UPDATE)
        self.check(reached[-1])
        return reached[-1]

    def check(self, mark: Mark) -> None:
        """Raise unless all that the mark has not copied is still as it was then."""
        is_live_state_ahead = mark.is_over and not mark.has_all_parts
        has_stepped = mark.is_over and _has_passed(mark.left)
        if is_live_state_ahead or has_stepped or mark.trained_count != len(self._model.freezing.joined):
            raise NoWholeState(_MID_UPDATE)
        if not mark.progress["announced"] and self._batch.is_shown_after_steps:
            raise NoWholeState("a resume would repeat after_step, whose handlers read the step's batch")
        sample = torch.cat([view.cpu() for view in self._views_of_weights()])
        if not has_same_values(mark.weights_sample, sample):
            raise NoWholeState("the weights have been changed since the last whole step")
        if not mark.copier.is_intact() or (mark.large_buffers and (mark.is_over or not mark.large_buffers.is_intact())):
            raise NoWholeState("large state of the task or a callback has changed since the last whole step")

    def entries(self, mark: Mark, about: dict[str, Any]) -> list[tuple[str, Any]]:
        """Return what `TrainState.entries` would have given at the mark. It does not touch the task's modules."""
        state = self._state
        parts = {**state.parts, "schedules": state.schedules}
        entries: list[tuple[str, Any]] = [("about", state.about(about)), ("state/progress", self._progress_of(mark))]
        for name, part in parts.items():
            if name in mark.parts:
                entries.append((f"state/{name}", mark.parts[name]()))
            elif not mark.has_all_parts:
                entries.append((f"state/{name}", Copier().state_of(part)()))
        entries += [(f"ema/{name}", value) for name, value in state.sharded_eval_weights()]
        entries += [(f"model/{name}", value) for name, value in self._model_entries(mark).items()]
        entries += [(f"optimizer/{name}", value) for name, value in self._sharding.sharded_optimizer_state()]
        return entries

    def _progress_of(self, mark: Mark) -> dict[str, Any]:
        if not isinstance(self._state.loader.sampler, ShardSampler) or self._state.world.size == 1:
            return mark.progress
        # Each process knows only its own lanes' places. All were known at the last save.
        return mark.progress | {"cursor": as_of_earlier(mark.progress["cursor"], self._state.whole_cursor)}

    def _model_entries(self, mark: Mark) -> dict[str, Shard | Any]:
        source = mark.buffers or mark.large_buffers
        buffers = source.tensors() if source else {}
        entries = {}
        for name, value in self._saved_items.items():
            if isinstance(value, nn.Parameter):
                entries[name] = self._sharding.entry_of(value)
        further_keys = self._state.about({})["tied"]
        for name, value in buffers.items():
            if plain_name(name) not in further_keys:
                entries[plain_name(name)] = value
        return entries | mark.other_entries


def _has_passed(event: torch.cuda.Event | None) -> bool:
    return event is None or bool(event.query())
