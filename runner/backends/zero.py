"""DeepSpeed's ZeRO: the optimizer's state is sharded, from stage 2 the gradients too, and at stage 3 the weights.

DeepSpeed is told that it trains in fp32 and does not clip. Autocast, loss scaling and clipping are the same code as
under the other strategies, because DeepSpeed's own would change the arithmetic.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from runner import console
from runner.backends import zero_internals
from runner.backends.base import Backend, Forward, is_elementwise_state, placed
from runner.errors import InputError
from runner.optim.gate import Gate, Verdict, step_optimizer

# In elements. DeepSpeed's own buckets are 2 GB each, and its stage 3 keeps a billion parameters gathered.
_BUCKET = 2**23


class Zero(Backend):
    needs_equal_passes = True
    communicates_in_backward = True

    def _wrap(self) -> None:
        self._deepspeed = zero_internals.import_deepspeed(self.world.device)
        self._deepspeed.init_distributed(dist.get_backend())
        (self._optimizer,) = self.optimizers.by_name.values()
        settings = self._settings()
        self._partition(settings)
        self._engine, *_ = self._deepspeed.initialize(model=self.passes, optimizer=self._optimizer, config=settings)
        zero_internals.keep_optimizer(self._engine, self._optimizer)
        self._linked = False
        self._used: set[int] = set()
        self._trainable_count = sum(parameter.requires_grad for parameter in self.parameters.values())
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(lambda used: self._used.add(id(used)))
            for parameter in self.parameters.values()
            if parameter.requires_grad
        ]

    def _partition(self, settings: dict[str, Any]) -> None:
        self.task.to(self.world.device)

    def _settings(self) -> dict[str, Any]:
        train = self.config.train
        assert not isinstance(train.deepspeed, str)
        own = _without_auto(copy.deepcopy(train.deepspeed or {}))
        zero: dict[str, Any] = {"stage": int(train.strategy[-1]), "reduce_bucket_size": _BUCKET}
        if self.shards_weights:
            limits = ("prefetch_bucket_size", "max_live_parameters", "max_reuse_distance")
            zero |= {f"stage3_{limit}": _BUCKET for limit in limits} | {"sub_group_size": _BUCKET}
        for what in {"none": (), "optimizer": ("optimizer",), "all": ("optimizer", "param")}[train.offload]:
            zero[f"offload_{what}"] = {"device": "cpu", "pin_memory": self.world.device.type == "cuda"}
        return own | {
            "zero_optimization": zero | own.get("zero_optimization", {}),
            "train_micro_batch_size_per_gpu": 1,  # required, and unused: the loop owns the accumulation window
            "gradient_accumulation_steps": 2,  # at 1, an offloaded gradient is overwritten, not added to
            "gradient_clipping": 0,  # DeepSpeed clips at 1.0 unless told 0
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._engine.destroy()

    def forward(self, function: Forward, data: Any, last: bool = False) -> Any:
        if torch.is_grad_enabled():
            self._engine.set_gradient_accumulation_boundary(last)
        return self._engine(function, data)

    def backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)

    def step(self, optimizers: Sequence[Optimizer], gate: Gate) -> Verdict:
        self._warn_of_unused()
        optimizer, verdicts = self._optimizer, list[Verdict]()
        own_step, had_own = optimizer.step, "step" in vars(optimizer)

        def gated_step() -> None:  # the engine calls it once for each flat slice
            if not verdicts:
                verdicts.append(gate.decide(zero_internals.gradient_norm(self._engine).to(self.world.device)))
            step_optimizer(optimizer, verdicts[0], own_step)

        vars(optimizer)["step"] = gated_step
        try:
            self._engine.step()
        finally:
            del vars(optimizer)["step"]
            if had_own:  # a torch scheduler wraps it
                vars(optimizer)["step"] = own_step
        assert bool(verdicts) == self._engine.was_step_applied(), "the engine stepped an optimizer of its own"
        if not verdicts:  # the engine found a non-finite gradient
            return gate.decide(torch.full((), torch.inf, device=self.world.device))
        return verdicts[0]

    def _warn_of_unused(self) -> None:
        if self._hooks and len(self._used) < self._trainable_count:
            unused = [
                name for name, each in self.parameters.items() if each.requires_grad and id(each) not in self._used
            ]
            console.warn(
                f"A step did not use {', '.join(unused[:3])}. ZeRO gives such a parameter a zero gradient, so weight "
                "decay and momentum still move it, as they would not under ddp. Freeze it, or use ddp."
            )
            while self._hooks:
                self._hooks.pop().remove()
        self._used.clear()

    def write(self, parameter: nn.Parameter, whole: Tensor) -> None:
        super().write(parameter, whole)
        if parameter.requires_grad:
            self._deepspeed.utils.safe_set_full_fp32_param(parameter, whole)

    def read_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        return self._deepspeed.utils.safe_get_full_grad(parameter)  # type: ignore[no-any-return]

    def read_optimizer(self, optimizer_name: str, name: str) -> Iterator[tuple[str, Any]]:
        flat = zero_internals.flat_parameters(self._engine, self._optimizer)[0]
        state = self._optimizer.state.get(flat, {})
        if state and not self._linked:
            zero_internals.link_optimizer_state(self._engine)
            self._linked = True
        for key, value in state.items():
            if is_elementwise_state(key, value, flat.shape):
                yield key, self._deepspeed.utils.safe_get_full_optimizer_state(self.parameters[name], key)
            else:
                yield key, value

    def write_optimizer(self, optimizer_name: str, name: str, state: Mapping[str, Any]) -> None:
        parameter = self.parameters[name]
        elementwise = [key for key, value in state.items() if is_elementwise_state(key, value, self.shape(parameter))]
        for flat in zero_internals.flat_parameters(self._engine, self._optimizer):
            held = self._optimizer.state[flat]
            for key, value in state.items():
                if key in elementwise and key not in held:
                    held[key] = torch.zeros_like(flat)
                elif key not in elementwise and (key not in held or (key == "step" and value > held[key])):
                    held[key] = placed(key, value, flat, self._optimizer)
        if not self._linked:
            zero_internals.link_optimizer_state(self._engine)
            self._linked = True
        for key in elementwise:
            self._write_state(parameter, key, state[key])

    def _write_state(self, parameter: nn.Parameter, key: str, whole: Tensor) -> None:
        self._deepspeed.utils.safe_set_full_optimizer_state(parameter, whole, key)


class Zero3(Zero):
    shards_weights = True

    def _partition(self, settings: dict[str, Any]) -> None:
        if self.config.train.compile:
            raise InputError("train.compile does not work under zero3. Use fsdp, or turn it off.")
        # One parameter at a time. The engine alone would first move the whole model to the device.
        remote = "cpu" if self.config.train.offload == "all" else None
        self._deepspeed.zero.Init(self.passes, config_dict_or_path=settings, dtype=torch.float32, remote_device=remote)
        for buffer in self.task.buffers():
            buffer.data = buffer.to(self.world.device)

    def shape(self, parameter: nn.Parameter) -> torch.Size:
        return zero_internals.whole_shape(parameter)

    def read(self, parameter: nn.Parameter) -> Tensor:
        shard = self.local(parameter).to(self.world.device)
        parts = shard.new_empty(self.world.size, shard.numel())
        dist.all_gather(list(parts), shard)
        shape = self.shape(parameter)
        return parts.view(-1)[: shape.numel()].view(shape)

    def write(self, parameter: nn.Parameter, whole: Tensor) -> None:
        own = self._own_part(parameter, whole)
        self.local(parameter).copy_(own)
        if parameter.requires_grad:
            self._deepspeed.utils.safe_set_local_fp32_param(parameter, own)

    def local(self, parameter: nn.Parameter) -> Tensor:
        return zero_internals.shard(parameter)

    def weights_changed(self) -> None:
        self._engine.empty_partition_cache()

    def _write_state(self, parameter: nn.Parameter, key: str, whole: Tensor) -> None:
        # The setter for whole tensors fails on the last rank when the size does not divide.
        self._deepspeed.utils.safe_set_local_optimizer_state(parameter, self._own_part(parameter, whole), key)

    def _own_part(self, parameter: nn.Parameter, whole: Tensor) -> Tensor:
        size = self.local(parameter).numel()
        part = whole.reshape(-1)[self.world.rank * size : (self.world.rank + 1) * size]
        return nn.functional.pad(part, (0, size - part.numel()))


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}
