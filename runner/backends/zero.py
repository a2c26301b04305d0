"""DeepSpeed's ZeRO at stages 1 and 2: the optimizer's state is sharded, and at stage 2 the gradients too."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from runner import console
from runner.backends import zero_internals
from runner.backends.base import Backend, Forward, placed
from runner.backends.zero_settings import engine_settings
from runner.optim.elementwise import is_elementwise_state
from runner.optim.gate import Gate, Verdict
from runner.optim.stepping import step_optimizer


class Zero(Backend):
    needs_equal_passes = True
    communicates_in_backward = True

    def _wrap(self) -> None:
        self._deepspeed = zero_internals.import_deepspeed(self.world.device)
        self._deepspeed.init_distributed(dist.get_backend())
        (self._optimizer,) = self.optimizers.by_name.values()
        settings = engine_settings(self.config.train, self.world.device, self.task)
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

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._engine.destroy()
        super().close()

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
        if state:
            self._link_state()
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
                    held |= placed({key: value}, flat, self._optimizer)
        self._link_state()
        for key in elementwise:
            self._write_state(parameter, key, state[key])

    def _link_state(self) -> None:
        if not self._linked:
            zero_internals.link_optimizer_state(self._engine)
            self._linked = True

    def _write_state(self, parameter: nn.Parameter, key: str, whole: Tensor) -> None:
        self._deepspeed.utils.safe_set_full_optimizer_state(parameter, whole, key)
