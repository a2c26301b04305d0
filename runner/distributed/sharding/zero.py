"""DeepSpeed's ZeRO. Stage 1 shards the optimizer's state, stage 2 the gradients too, and stage 3 the weights too.

DeepSpeed is told that it trains in fp32 and does not clip. Autocast, loss scaling and clipping are the same code as
under the other strategies, because DeepSpeed's own would change the arithmetic.
"""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.checkpoint.shards import Cut, Shard, fill, read_whole
from runner.config.external.setting import OFFLOAD_SECTIONS
from runner.config.schema import TrainSection
from runner.distributed import deepspeed_internals
from runner.distributed.gradients.gradient_queue import GradientQueue, backward_order
from runner.distributed.model.freezing import trainable
from runner.distributed.model.half_weights import gatherable_in_half
from runner.distributed.sharding.pieces import IN_FLAT, Pieces
from runner.distributed.sharding.same_collectives import SameCollectives
from runner.distributed.strategy import Forward, Strategy
from runner.optim.elementwise import is_elementwise_state, placed
from runner.optim.stepping import GradGuard, StepDecision, step_optimizer
from runner.runtime import environment
from runner.runtime.errors import InputError

# In elements. DeepSpeed's own buckets are 2 GB each, and its stage 3 keeps a billion parameters gathered.
_BUCKET = 2**23
_KEPT = 100_000  # stage 3 keeps a parameter of up to this many elements gathered, as it does by default


class Zero(Strategy):
    """Stages 1 and 2, in which every process holds the whole weights."""

    _communicates_per_micro_batch = True

    def _wrap(self) -> None:
        self._undo.enter_context(environment.default("LOCAL_RANK", "0"))  # DeepSpeed expects a launcher
        self._deepspeed = deepspeed_internals.import_deepspeed(self._world.device)
        self._deepspeed.init_distributed(dist.get_backend())
        self._optimizer: Any = next(iter(self._optimizers.values()), None)
        settings = engine_settings(self._train, self._world.device, self._task)
        for parameter in self._parameters.values():  # DeepSpeed cannot broadcast a transposed or channels_last one
            parameter.data = parameter.data.contiguous()
        self._partition(settings)
        self._engine, *_ = self._deepspeed.initialize(model=self._root, optimizer=self._optimizer, config=settings)
        self._is_last = self._any_used_all = False
        self._used: set[str] = set()  # by this process in this update
        self._unused: set[str] = set()  # by every process in the latest update
        self._trained = {each: name for name, each in self._parameters.items() if name in self.freezing.joined}
        self._views = {each: each.data for each in self._trained if not self.shards_weights}  # of DeepSpeed's buffer
        self._hooks = [each.register_hook(partial(self._note, name)) for each, name in self._trained.items()]
        if self._optimizer:
            deepspeed_internals.keep_optimizer(self._engine, self._optimizer)
            places = deepspeed_internals.places(self._engine, self._optimizer, self._trained)
            self._pieces = Pieces(self._optimizer, places)
            if self._world.device.type == "cuda" and self._train.offload == "none":
                deepspeed_internals.end_passes_without_waiting(self._engine)
        self._keep_in_step()

    def _keep_in_step(self) -> None:
        """See to it that the processes' collectives match, whichever parameters each of them uses."""
        hand_on = deepspeed_internals.take_over_gradients(self._engine, lambda: self._queue.flush())
        order = backward_order(self._task, list(self._trained))
        self._queue: GradientQueue = self._undo.enter_context(closing(GradientQueue(order, hand_on)))

    def _note(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and not self._is_dummy:
            self._used.add(name)

    def _take_in(self, names: list[str]) -> None:
        raise InputError(
            f"{names[0]} began frozen and was unfrozen later, but train.strategy={self._train.strategy} shards only "
            "what is trainable at the start. Build the task with it trainable and freeze it in before_run, or use "
            "ddp or fsdp."
        )

    def gather_history(self) -> dict[str, Any]:
        return super().gather_history() | {"zero_steps_apart": self._pieces.apart}

    def load_history(self, history: Mapping[str, Any]) -> None:
        super().load_history(history)
        self._pieces.apart = history.get("zero_steps_apart", False)  # a kernel may round a flat slice differently

    def load_optimizer_state(self, saved: Mapping[str, Any], optimizers: Collection[str]) -> None:
        self._loaded: dict[str, dict[str, Any]] = {}
        super().load_optimizer_state(saved, optimizers)
        self._pieces.restore(self._loaded)

    def _partition(self, settings: dict[str, Any]) -> None:
        self._task.to(self._world.device)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._engine.destroy()
        super().close()

    def _forward(self, function: Forward, data: Any, last: bool = False) -> Any:
        if torch.is_grad_enabled():
            self._is_last = last
            self._engine.set_gradient_accumulation_boundary(last)
        return self._engine(function, data)

    def _backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)
        self._end_pass(len(self._used) == len(self._trained))

    def _end_pass(self, used_all: bool) -> None:
        if self._is_last:
            complete, late = self._world.sum([used_all, bool(self._queue.late)])
            self._any_used_all = bool(complete)
            if late:
                deepspeed_internals.reduce_again(self._engine)

    def _reduce(self, parameters: Sequence[nn.Parameter]) -> None:
        self._unused = self._unused_everywhere(self.freezing.joined.keys() - self._used, self._any_used_all)
        self._used.clear()

    def _step(self, optimizers: Sequence[Optimizer], guard: GradGuard) -> StepDecision:
        self._refresh_master()
        if self._unused:
            self._pieces.split()
        optimizer, decisions = self._optimizer, list[StepDecision]()
        own_step, had_own = optimizer.step, "step" in vars(optimizer)

        def guarded_step() -> None:  # the engine calls it once for each flat slice
            if not decisions:
                decisions.append(guard.decide(deepspeed_internals.gradient_norm(self._engine).to(self._world.device)))
            with self._pieces.in_place_of_flats(self._unused) if self._pieces.apart else nullcontext():
                step_optimizer(optimizer, decisions[0], own_step)

        vars(optimizer)["step"] = guarded_step
        try:
            self._engine.step()
        finally:
            del vars(optimizer)["step"]
            if had_own:  # a torch scheduler wraps it
                vars(optimizer)["step"] = own_step
        assert bool(decisions) == self._engine.was_step_applied(), "the engine stepped an optimizer of its own"
        if not decisions:  # the engine found a non-finite gradient
            return guard.decide(torch.full((), torch.inf, device=self._world.device))
        return decisions[0]

    def _refresh_master(self) -> None:
        """A handler or a forward call may have changed the task's weights."""
        for parameter in self._trained:
            self._copy_to_master(parameter)

    def _load(self, parameter: nn.Parameter, saved: Tensor) -> None:
        super()._load(parameter, saved)
        if parameter in self._trained:
            self._copy_to_master(parameter)

    def _copy_to_master(self, parameter: nn.Parameter) -> None:
        """DeepSpeed steps a copy of its own of this process's part."""
        name, view = self._trained[parameter], self._views[parameter]
        if parameter.data_ptr() != view.data_ptr():  # its `data` was assigned, or an RNN has flattened its weights
            parameter.data = view.copy_(parameter.detach())
        self._pieces.view(name, self._pieces.flats[name]).copy_(view.view(-1)[self._stepped(name)])

    def _state_cut(self, name: str) -> Cut:
        """Stages 1 and 2 lay a group's parameters end to end, and give each process an equal stretch."""
        return Cut(self._pieces.flats[name].numel(), int(self._views[self._parameters[name]].storage_offset()))

    def _stepped(self, name: str) -> slice:
        """The elements of a flattened parameter that this process steps."""
        return self._state_cut(name).part(self._world.rank, self._shape(self._parameters[name]).numel())

    def _gather_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        if self._trained[parameter] in self._unused:
            return None
        with trainable([parameter]):  # DeepSpeed has nothing for a frozen one
            return self._deepspeed.utils.safe_get_full_grad(parameter)  # type: ignore[no-any-return]

    def _states(self, optimizer: Optimizer, names: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        for name in names:
            state, held = dict(self._pieces.state_of(name)), optimizer.state.get(self._pieces.flats[name], {})
            whole = self._shape(self._parameters[name]), self._state_cut(name), self._world.size
            flat = [key for key, value in state.items() if value is IN_FLAT]
            yield name, state | {key: Shard(self._pieces.view(name, held[key]), *whole) for key in flat}

    def _load_state(self, optimizer: Optimizer, name: str, state: Mapping[str, Any]) -> None:
        shape, flat = self._shape(self._parameters[name]), self._pieces.flats[name]
        elementwise = [key for key, value in state.items() if is_elementwise_state(key, value, shape)]
        others = {key: read_whole(state[key]) for key in state if key not in elementwise}
        held = self._optimizer.state[flat]
        held |= {key: torch.zeros_like(flat) for key in elementwise if key not in held}
        held |= placed(others, flat, self._optimizer)
        self._loaded[name] = placed(others, flat, self._optimizer) | dict.fromkeys(elementwise, IN_FLAT)
        for key in elementwise:
            fill(self._pieces.view(name, held[key]), state[key], self._stepped(name).start)


class Zero3(Zero):
    """Stage 3, in which each module's weights are gathered just before it runs."""

    shards_weights = True

    def _wrap(self) -> None:
        super()._wrap()
        if self._root.dtype:
            for parameter in self._halved:
                deepspeed_internals.gather_in(self._root.dtype, parameter)
        names = {each: name for name, each in self._parameters.items()}
        for module in self._task.modules():
            if own := {names[each]: each for each in module.parameters(recurse=False)}:
                compare = partial(self._compare_gathered, own, self._root.dtype)
                self._hooks.append(module.register_forward_hook(lambda *_, compare=compare: compare(), prepend=True))

    def _keep_in_step(self) -> None:
        self._same, self._passes = SameCollectives(self._world), 0
        # By identity, since a torchmetric's hash follows its state.
        names = {id(each): name for name, each in (*self._parameters.items(), *self._task.named_modules())}
        note, call = lambda each: self._same.note(names.get(id(each), "")), self._same.call
        self._undo.enter_context(deepspeed_internals.collectives_through(self._engine, call, note))

    def _note(self, name: str, gradient: Tensor | None) -> None:
        super()._note(name, gradient)
        if self._parameters[name].grad is not None:  # a reentrant checkpoint brings more, and a bucket takes it once
            deepspeed_internals.reduce_bucket(self._engine)

    def _forward(self, function: Forward, data: Any, last: bool = False) -> Any:
        # An update's first pass finds other weights gathered than the later ones do.
        self._same.begin("infer" if not torch.is_grad_enabled() else "later" if self._passes else "first")
        if self._world.device.type == "cuda":
            deepspeed_internals.gather_after_queued_work(self._engine)
        output = super()._forward(function, data, last)
        if not torch.is_grad_enabled():
            self._same.end()
        return output

    def _end_pass(self, used_all: bool) -> None:
        self._passes = 0 if self._is_last else self._passes + 1
        self._any_used_all = self._same.end(used_all)

    def _partition(self, settings: dict[str, Any]) -> None:
        self._root.saves_no_casts = True
        self._halved = gatherable_in_half(self._task)
        # DeepSpeed puts a function of its own in this one's place, for the whole process, and never takes it back.
        self._undo.callback(setattr, nn.functional, "linear", nn.functional.linear)
        # One parameter at a time. The engine alone would first move the whole model to the device.
        remote = "cpu" if self._train.offload == "all" else None
        self._deepspeed.zero.Init(self._root, config_dict_or_path=settings, dtype=torch.float32, remote_device=remote)
        for buffer in self._task.buffers():
            buffer.data = buffer.to(self._world.device)

    def _shape(self, parameter: nn.Parameter) -> torch.Size:
        return deepspeed_internals.whole_shape(parameter)

    def _gather(self, parameter: nn.Parameter) -> Tensor:
        shape = self._shape(parameter)
        return self._world.concatenated(self._local(parameter).to(self._world.device))[: shape.numel()].view(shape)

    def _copy_to_master(self, parameter: nn.Parameter) -> None:
        name = self._trained[parameter]
        self._pieces.view(name, self._pieces.flats[name]).copy_(self._local(parameter))

    def _local(self, parameter: nn.Parameter) -> Tensor:
        return deepspeed_internals.shard(parameter)

    def _cut(self, parameter: nn.Parameter) -> Cut:
        return Cut(self._local(parameter).numel())

    def _state_cut(self, name: str) -> Cut:
        return self._cut(self._parameters[name])

    def _drop_gathered(self) -> None:
        deepspeed_internals.release_gathered(self._engine)


def engine_settings(train: TrainSection, device: torch.device, task: nn.Module) -> dict[str, Any]:
    """The config that DeepSpeed is given: Lockstep's defaults, the user's JSON, and what must not be changed."""
    assert not isinstance(train.deepspeed, str)
    own = _without_auto(copy.deepcopy(train.deepspeed or {}))
    zero: dict[str, Any] = {"stage": int(train.strategy[-1]), "overlap_comm": True}
    zero["reduce_bucket_size"] = min(_BUCKET, sum(parameter.numel() for parameter in task.parameters()))
    if train.strategy == "zero3":
        zero |= _gather_limits(task) | {"sub_group_size": _BUCKET}
        # Its own linear function would round differently under autocast, where `casts_not_saved` does the same job.
        zero["memory_efficient_linear"] = train.precision in ("fp32", "tf32")
    zero |= own.get("zero_optimization") or {}
    for section in OFFLOAD_SECTIONS[train.offload]:
        zero[section] = {"device": "cpu", "pin_memory": device.type == "cuda"} | (zero.get(section) or {})
    return own | {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # required, and unused: the loop owns the accumulation window
        "gradient_accumulation_steps": 2,  # at 1, an offloaded gradient is overwritten, not added to
        "gradient_clipping": 0,  # DeepSpeed clips at 1.0 unless told 0
        "timers": {"throughput": {"enabled": False}},  # nothing reads it, and it waits for the GPU in every pass
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _gather_limits(task: nn.Module) -> dict[str, int]:
    """Stage 3 prefetches only what its limit leaves beside the weights in use, and the small ones that it keeps."""
    largest = max(sum(each.numel() for each in module.parameters(recurse=False)) for module in task.modules())
    kept = sum(each.numel() for each in task.parameters() if each.numel() <= _KEPT)
    return {
        "stage3_param_persistence_threshold": _KEPT,
        "stage3_prefetch_bucket_size": _BUCKET,
        "stage3_max_live_parameters": kept + largest + 2 * _BUCKET,
        "stage3_max_reuse_distance": _BUCKET,
    }


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}
