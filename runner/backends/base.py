"""The backend for one device, which is also the interface that the other strategies fill in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.backends.blocks import ReplacedForwards, checkpoint_activations
from runner.backends.buffers import Buffers
from runner.backends.compiler import Compiler
from runner.backends.half_weights import HalvedFrozenWeights, casts_not_saved
from runner.backends.world import World
from runner.config.schema import Config
from runner.data.transfer import transfer_to
from runner.optim.elementwise import is_elementwise_state
from runner.optim.fused_adam import FusedAdam
from runner.optim.gate import Gate, Verdict
from runner.optim.groups import parameters_of
from runner.optim.optimizers import Optimizers
from runner.optim.stepping import gradient_norm, step_optimizer
from runner.task import plain_name

Forward = Callable[[Any], Any]
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Passes(nn.Module):
    """What a strategy wraps: any function of the task, called at the run's precision."""

    def __init__(self, task: nn.Module, config: Config, device: torch.device) -> None:
        super().__init__()
        self.task = task
        self.dtype, self._device_type = _AUTOCAST.get(config.train.precision), device.type
        self.caches_casts = config.train.strategy not in ("zero3", "fsdp")  # the cache lasts for the whole pass
        self.saves_no_casts = False  # for sharded weights that reach autocast in fp32

    def forward(self, function: Forward, data: Any) -> Any:
        if self.dtype is None:
            output = function(data)
        else:
            sparing = casts_not_saved() if self.saves_no_casts else nullcontext()
            with torch.autocast(self._device_type, self.dtype, cache_enabled=self.caches_casts), sparing:
                output = function(data)
        # The sharded strategies hook the tensors that they find in the output, and do not look into objects.
        return {"loss": output.loss} if torch.is_grad_enabled() and hasattr(output, "loss") else output


class Backend:
    """Methods that read or write state are collective: every process calls them, in the same order."""

    shards_weights = False
    needs_equal_passes = False  # whether a process with less to do must run fillers
    communicates_in_backward = False

    def __init__(self, task: nn.Module, optimizers: Optimizers, config: Config, world: World) -> None:
        self.task, self.optimizers, self.config, self.world = task, optimizers, config, world
        self.passes = Passes(task, config, world.device)
        self.buffers = Buffers(task)
        self.parameter_count = sum(parameter.numel() for parameter in task.parameters())
        self.parameters = {plain_name(name): parameter for name, parameter in task.named_parameters()}
        self._kernels = {optimizer: FusedAdam(optimizer) for optimizer in optimizers.by_name.values()}
        if world.size > 1:
            for buffer in task.buffers():
                if buffer.layout == torch.strided:
                    buffer.data = world.from_rank_zero(buffer)
        self.transfer = transfer_to(world.device)
        with ExitStack() as self._undo:
            forwards = self._undo.enter_context(closing(ReplacedForwards()))
            self.compiler = self._undo.enter_context(closing(Compiler(task, config.train, forwards)))
            checkpoint_activations(task, config.train.activation_checkpointing, forwards)
            self.compiler.attach([each for each in task.parameters() if each.requires_grad], forwards)
            if self.passes.dtype and not self.shards_weights and not getattr(task, "save_frozen", True):
                self._undo.callback(HalvedFrozenWeights(task, self.passes.dtype, world.device).close)
            self._wrap()
            self._undo = self._undo.pop_all()

    def _wrap(self) -> None:
        self.task.to(self.world.device)
        for optimizer in self.optimizers.by_name.values():  # Adagrad makes its state at once
            for parameter, state in optimizer.state.items():
                state.update(placed(state, parameter, optimizer))

    def close(self) -> None:
        """Let go of the task."""
        self._undo.close()

    # An update

    def forward(self, function: Forward, data: Any, last: bool = False) -> Any:
        """Run one pass. Gradients are synchronised in the backward pass that follows the `last` one."""
        return self.passes.forward(function, data)

    def backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        """Add to the gradients. The strategy will take their mean over the processes."""
        torch.autograd.backward(loss, inputs=only)

    def reduce(self, parameters: Sequence[nn.Parameter]) -> None:
        """Finish synchronising the gradients."""

    def step(self, optimizers: Sequence[Optimizer], gate: Gate) -> Verdict:
        held = parameters_of(*optimizers)
        verdict = gate.decide(self._norm(held))
        for optimizer in optimizers:
            if not self._kernels[optimizer].step(verdict.divisor, verdict.skipped):
                step_optimizer(optimizer, verdict)
        for parameter in held:
            parameter.grad = None
        return verdict

    def _norm(self, parameters: Sequence[Tensor]) -> Tensor:
        return gradient_norm(parameters, self.world.device)

    # State, as whole tensors under plain names

    def shape(self, parameter: nn.Parameter) -> torch.Size:
        return parameter.shape

    def read(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach()

    def write(self, parameter: nn.Parameter, whole: Tensor) -> None:
        parameter.detach().copy_(whole)

    def read_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        """The gradient between `reduce` and `step`."""
        return parameter.grad

    def local(self, parameter: nn.Parameter) -> Tensor:
        """The part of a parameter that this process holds."""
        return parameter.detach()

    def weights_changed(self) -> None:
        """Drop any copy of the weights, after they were written from outside."""

    def read_optimizer(self, optimizer_name: str, name: str) -> Iterator[tuple[str, Any]]:
        """The optimizer's state for the parameter `name`."""
        yield from self.optimizers.by_name[optimizer_name].state.get(self.parameters[name], {}).items()

    def write_optimizer(self, optimizer_name: str, name: str, state: Mapping[str, Any]) -> None:
        optimizer, parameter = self.optimizers.by_name[optimizer_name], self.parameters[name]
        optimizer.state[parameter] = placed(state, parameter, optimizer)


def placed(state: Mapping[str, Any], parameter: Tensor, optimizer: Optimizer) -> dict[str, Any]:
    """A copy of a parameter's optimizer state, with each piece on the device where torch keeps it."""
    return {key: _placed(key, value, parameter, optimizer) for key, value in state.items()}


def _placed(key: str, value: Any, parameter: Tensor, optimizer: Optimizer) -> Any:
    if isinstance(value, list):
        return [_placed(key, item, parameter, optimizer) for item in value]
    if not isinstance(value, Tensor):
        return value
    if is_elementwise_state(key, value, parameter.shape):  # a fused kernel takes it to have the parameter's strides
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    on_host = key == "step" and not (optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"))
    return value.to("cpu" if on_host else parameter.device, copy=True)
