"""Refuses forward calls that change the task's state in a way that would follow the process count.

A process sees only what its own micro-batches have done to that state. That is harmless if the change does not depend
on the samples and happens once in a step, as it does while every process has one micro-batch of the default size.
A plain attribute is harmless too if the loss does not depend on it.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.data.batch import MicroBatch, SyncedBatch
from runner.data.nested import copied, map_leaves, moved, tensors_in
from runner.distributed.engine import Engine
from runner.distributed.objective import Forward, Objective
from runner.distributed.observer import Observer
from runner.distributed.world import World
from runner.runtime.attributes import Place, Stamp, content_of, is_storable
from runner.runtime.collectives import without_collectives
from runner.runtime.errors import InputError
from runner.runtime.events import Callback
from runner.runtime.seeds import seed_host_and_device
from runner.runtime.torch_internals import foreach_norm
from runner.tasks.outputs import read_output
from runner.trainer.run import Run

_Norms = dict[tuple[str, torch.dtype], float]  # by name and type, since unfreezing a 16-bit weight changes its norm
_MOST_LINES_BETWEEN_WATCHES = 64
_FAR_AHEAD = 10**6  # calls, by which a counter is moved on to see whether the loss will ever depend on it
_TOLERANCE = 1e-6
_MOST_NAMED = 3
_SET_UP_ADVICE = "If a layer sets itself up from its first batch, call the model once when you build the task."
_SAMPLES_ADVICE = "If it follows the samples, change it in global_loss, which sees the whole batch."
_ALLOW_ADVICE = "To accept the difference, set train.allow_stateful_forward=true."
_NO_COLLECTIVES = (
    "in a forward call, which a process with fewer micro-batches would never join. Remove it, and use global_loss for "
    "what needs the whole batch; or set data.drop_last and a micro-batch size that fills every process."
)


class _Before(NamedTuple):
    """The task's state as a watched update begins."""

    norms: _Norms
    buffers: dict[str, Any]  # their contents
    attributes: dict[Place, Stamp]


class _Changes(NamedTuple):
    """What one process's forward calls have changed, each with something that stands for its new value."""

    weights: dict[str, float]
    buffers: dict[str, Any]
    resized: set[str]  # those of the buffers that are new, or have another size, as a cache may
    attributes: dict[Place, Any]
    has_buffers: bool  # besides BatchNorm's


class _Suspects(NamedTuple):
    """State that has changed, and that a trial is to judge."""

    buffers: set[str]
    attributes: set[Place]


class ForwardEffects(Callback, Observer):
    """Watches a launch's first two steps, and later ones ever more seldom. Its methods are collective.

    Args:
        engine: Runs the task.
        world: The processes.
        every: The steps between log lines, at which the device is read anyway.
        size_is_default: Whether the micro-batch size has been left to the process count.
        is_allowed: The config's `train.allow_stateful_forward`.
    """

    def __init__(self, engine: Engine, world: World, every: int, size_is_default: bool, is_allowed: bool) -> None:
        self._engine = engine
        self._model = engine.model
        self._world = world
        self._every = every
        self._size_is_default = size_is_default
        self._is_allowed = is_allowed
        self._steps_done = 0  # in this launch
        self._is_watching = False
        self._was_uneven = False  # whether the processes have once had unequal numbers of micro-batches
        # An exact run refuses them anyway, and SyncBatchNorm has idle processes repeat a micro-batch.
        syncs = any(isinstance(module, nn.SyncBatchNorm) for module in self._model.task.modules())
        self._may_refuse_collectives = not (world.exact or world.mesh or syncs or self._model.compiler.enabled)
        self._refuses_collectives = False
        self._after_forward: dict[Place, Stamp] | None = None  # the attributes in the last watched update
        self._batch: SyncedBatch | None = None
        self._optimizer = ""  # of the update that is under way
        self._before: _Before | None = None
        self._changed_buffers: dict[str, Any] | None = None  # by this process's first micro-batch
        self._unequal_by_handlers: set[Place] = set()
        self._suspects: dict[str, _Suspects] = {}  # by the optimizer in whose update they changed
        # What a process that had no micro-batch takes from rank zero.
        self._shared_weights: set[str] = set()
        self._shared_attributes: set[Place] = set()

    def before_run(self, run: Run) -> None:
        self._engine.observers.append(self)

    def before_step(self, run: Run) -> None:
        self._steps_done += 1
        lines = self._steps_done // self._every
        is_due = lines.bit_count() <= 1 or lines % _MOST_LINES_BETWEEN_WATCHES == 0
        self._is_watching = self._steps_done <= 2 or (is_due and (run.step + 1) % self._every == 0)

    def after_eval(self, run: Run) -> None:
        self._share_attributes()

    def update_begins(self, batch: SyncedBatch, objective: Objective) -> None:
        self._batch = batch
        self._optimizer = objective.optimizer
        if objective.optimizer in self._suspects:
            self._try(self._suspects.pop(objective.optimizer), batch, objective)

        is_uneven = batch.micro_batch_count % self._world.data.size != 0 and not self._engine.gradients.needs_dummies
        self._refuses_collectives = is_uneven and not self._was_uneven and self._may_refuse_collectives
        self._was_uneven |= is_uneven

        sharding = self._engine.sharding
        is_alone = self._world.size == 1 and not (self._world.exact or sharding.shards_weights)
        if not self._is_watching or (is_alone and not (self._size_is_default and batch.micro_batch_count > 1)):
            return
        if sharding.shards_weights:
            sharding.lost_changes = set()
        self._before = _Before(self._weight_norms(), self._buffer_contents(), self._model.attributes.stamps())
        if self._world.size > 1 and not self._is_allowed:
            self._check_handlers(self._before)

    def wrap_forward(self, micro: MicroBatch, function: Forward) -> Forward:
        return without_collectives(function, _NO_COLLECTIVES) if self._refuses_collectives else function

    def forward_done(self, loss: Tensor) -> None:
        if self._before and self._changed_buffers is None:  # an exact run puts them back after each micro-batch
            earlier = self._before.buffers
            self._changed_buffers = {
                name: content for name, content in self._buffer_contents().items() if content != earlier.get(name)
            }

    def gradients_ready(self, loss_scale: Tensor | None) -> None:
        assert self._batch is not None
        if self._before:
            self._check_lost_changes()
            by_rank = [changes for changes in self._world.gather(self._changes(self._before)) if changes is not None]
            self._before = None
            self._changed_buffers = None
            if any(changes.has_buffers for changes in by_rank):
                self._model.buffers.look_for_new()
            self._judge(by_rank, self._batch)
        if self._world.size > 1 and (self._batch.any_idle or self._is_allowed):
            for name in sorted(self._shared_weights):
                self._model.parameters[name].detach().copy_(self._model.first_copy(name))
            self._share_attributes()

    # What has changed

    def _weight_norms(self) -> _Norms:
        """Return the norms of the weights that this process holds whole."""
        weights = {}
        for name, parameter in self._model.parameters.items():
            has_norm = parameter.is_complex() or (parameter.is_floating_point() and parameter.itemsize > 1)
            is_whole = not (self._engine.sharding.cut(parameter) or name in self._model.splits)
            if parameter.layout == torch.strided and has_norm and is_whole:
                weights[name, parameter.dtype] = parameter.detach()
        if not weights:
            return {}
        norms = torch.stack(foreach_norm(list(weights.values())))
        return dict(zip(weights, norms.nan_to_num().tolist(), strict=True))

    def _buffer_contents(self) -> dict[str, Any]:
        buffers = self._model.buffers.others()
        return {name: content_of(buffer.data) for name, buffer in buffers.items() if not self._is_spectral_norms(name)}

    def _is_spectral_norms(self, name: str) -> bool:
        """Return whether a buffer is a vector of power iteration. However often that runs, it nears one value."""
        path, _, key = name.rpartition(".")
        owner: nn.Module = self._model.task.get_submodule(path)
        is_older_kind = key.endswith(("_u", "_v")) and hasattr(owner, f"{key[:-2]}_orig")
        return is_older_kind or type(owner).__name__ == "_SpectralNorm"

    def _changes(self, before: _Before) -> _Changes | None:
        """Return what this process's forward calls have changed, or None if it has made none."""
        if self._changed_buffers is None:
            return None
        norms = self._weight_norms()
        weights = {key[0]: norm for key, norm in norms.items() if norm != before.norms.get(key, norm)}
        resized = {
            name
            for name, (shape, *_) in self._changed_buffers.items()
            if name not in before.buffers or before.buffers[name][0] != shape
        }
        attributes = {}
        self._after_forward = self._model.attributes.stamps()
        for place, stamp in self._after_forward.items():
            is_changed = place not in before.attributes or before.attributes[place].content != stamp.content
            if is_changed and is_storable(stamp.value):
                attributes[place] = stamp.content
        return _Changes(weights, self._changed_buffers, resized, attributes, bool(self._model.buffers.others()))

    def _check_lost_changes(self) -> None:
        """Refuse a change to a sharded weight, which reaches only a gathered copy."""
        sharding = self._engine.sharding
        lost_here = sharding.lost_changes
        if lost_here is None:
            return
        sharding.lost_changes = None
        names = sorted(set.union(*self._world.gather(lost_here)))
        if names:
            raise InputError(
                f"A forward call changed the parameter {names[0]}, which is sharded, so the change is lost. "
                f"{_SET_UP_ADVICE} Else use train.strategy=zero2 or ddp."
            )

    # Whether it matters

    def _check_handlers(self, before: _Before) -> None:
        """Look for state that handlers have made unequal, as from what a process's own forward calls have kept."""
        earlier = self._after_forward or before.attributes
        attributes = {
            place: stamp.content
            for place, stamp in before.attributes.items()
            if place in earlier and earlier[place].content != stamp.content and is_storable(stamp.value)
        }
        by_rank = self._world.gather((before.buffers, attributes))
        _, unequal_buffers = _changed([buffers for buffers, _ in by_rank])
        _, self._unequal_by_handlers = _changed([attributes for _, attributes in by_rank])
        if unequal_buffers:
            raise InputError(
                f"A handler has given the task's {min(unequal_buffers)} another value on each process. Each has seen "
                f"only its own micro-batches. {_SAMPLES_ADVICE} {_ALLOW_ADVICE}"
            )

    def _judge(self, by_rank: list[_Changes], batch: SyncedBatch) -> None:
        """Refuse the changes that follow the process count, and note those that need a trial."""
        weights, unequal_weights = _changed([changes.weights for changes in by_rank])
        buffers, unequal_buffers = _changed([changes.buffers for changes in by_rank])
        attributes, unequal_attributes = _changed([changes.attributes for changes in by_rank])
        if weights and self._world.exact:
            raise InputError(
                f"A forward call changed the parameter {min(weights)}, which the micro-batches on other processes "
                f"cannot see. {_SET_UP_ADVICE} Else change it in after_step, or turn train.exact off."
            )

        self._shared_weights |= weights
        is_once_in_step = self._size_is_default and batch.local.rounds == 1
        if is_once_in_step:
            self._shared_attributes |= attributes - unequal_attributes
        if self._is_allowed or batch.micro_batch_count == 1:
            return

        resized = set.union(set(), *(changes.resized for changes in by_rank))
        refused = unequal_weights | (unequal_buffers - resized)
        if not is_once_in_step and self._steps_done > 1:
            # A trainable weight that is changed is being kept within bounds, which does no harm when it is repeated.
            refused |= {name for name in weights if not self._model.parameters[name].requires_grad}
        if refused:
            raise _stateful_error(sorted(refused))

        if is_once_in_step:
            buffers = unequal_buffers
            attributes = unequal_attributes
        attributes = attributes | self._unequal_by_handlers
        if buffers or attributes:
            self._suspects[self._optimizer] = _Suspects(buffers, attributes)

    def _try(self, suspects: _Suspects, batch: SyncedBatch, objective: Objective) -> None:
        """Refuse buffers that every call changes anew, and attributes that the loss depends on."""
        values = self._model.attributes.values()
        own = {place: values[place] for place in suspects.attributes if is_storable(values.get(place, ...))}
        on_main = self._world.broadcast(moved(copied(_detached(own)), "cpu"))
        on_main = {place: _placed(value, own.get(place)) for place, value in on_main.items()}
        culprits: list[str] = []

        def trial(data: Any) -> None:
            with suppress(Exception), torch.set_grad_enabled(not self._engine.sharding.shards_weights):
                culprits.extend(self._culprits(suspects, on_main, objective, data))

        self._engine.dry_run(batch, trial)
        names = sorted({name for names in self._world.gather(culprits) for name in names})
        if names:
            raise _stateful_error(names)

    def _culprits(self, suspects: _Suspects, on_main: dict[Place, Any], objective: Objective, data: Any) -> list[str]:
        """Return the suspects that matter, going by calls with one micro-batch and several states."""
        attributes = self._model.attributes

        def loss() -> float:
            seed_host_and_device(0, self._world.device)
            output = objective.function(copied(data))
            if objective.to_loss is None:
                return float(read_output(output)["loss"].detach())
            return sum(float(tensor.detach().double().abs().sum()) for tensor in tensors_in(output))

        def loss_with(values: dict[Place, Any]) -> float:
            with self._engine.state_preserved(), suppress(Exception):  # it may not take such values
                attributes.assign(values)
                return loss()
            return usual

        start = attributes.snapshot()
        with self._engine.state_preserved():
            usual = loss()
            buffers = self._buffer_contents()
            stamps = attributes.stamps()
            start.restore_generators()
            after_a_call = loss()
            buffers_changed_again = {name for name, now in self._buffer_contents().items() if now != buffers.get(name)}
            changed_again = suspects.attributes.intersection(attributes.changed_since(stamps))
            values = attributes.values()
        far_ahead = {
            place: values[place] + _FAR_AHEAD * (values[place] - stamps[place].value)
            for place in changed_again & stamps.keys()
            if type(values[place]) in (int, float) and type(stamps[place].value) in (int, float)
        }

        noise = abs(loss_with({}) - usual)
        others = (after_a_call, loss_with(far_ahead), loss_with(on_main))
        is_affected = math.isfinite(usual) and not all(
            math.isclose(other, usual, rel_tol=_TOLERANCE, abs_tol=4 * noise) for other in others
        )
        culprits = sorted(suspects.buffers & buffers_changed_again)
        if is_affected and not culprits:
            culprits = [".".join(place).lstrip(".") for place in changed_again or suspects.attributes]
        return culprits

    def _share_attributes(self) -> None:
        """Give all processes rank zero's numbers and tensors, which a process with no micro-batch has not moved on."""
        if self._world.size == 1 or not self._shared_attributes:
            return
        values = self._model.attributes.values()
        shared = {place: values.get(place) for place in self._shared_attributes}
        shared = {place: value for place, value in shared.items() if isinstance(value, int | float | Tensor)}
        on_main = self._world.broadcast(moved(_detached(shared), "cpu"))
        if not self._world.is_main:
            self._model.attributes.assign(
                {place: _placed(value, values.get(place)) for place, value in on_main.items()}
            )


def _changed(by_rank: list[dict[Any, Any]]) -> tuple[set[Any], set[Any]]:
    """Return what any process has changed, and what they have not all changed alike."""
    changed = {key for changes in by_rank for key in changes}
    unequal = {key for key in changed if any(changes.get(key) != by_rank[0].get(key) for changes in by_rank)}
    return changed, unequal


def _detached(values: dict[Place, Any]) -> dict[Place, Any]:
    return dict(map_leaves(Tensor.detach, values))


def _placed(value: Any, like: Any) -> Any:
    """Return a value from another process, on the device of the tensor whose place it takes."""
    if isinstance(value, Tensor) and isinstance(like, Tensor):
        return value.to(like.device)
    return value


def _stateful_error(names: list[str]) -> InputError:
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += f" and {len(names) - _MOST_NAMED} more"
    return InputError(
        f"Forward calls change the task's {listed}. A process sees only what its own micro-batches do to that, so the "
        f"model would follow the process count. Change it in after_step. {_SAMPLES_ADVICE} {_SET_UP_ADVICE} "
        f"{_ALLOW_ADVICE}"
    )
