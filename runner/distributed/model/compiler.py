"""`train.compile`: what is handed to `torch.compile`, and a warning when little of it was compiled."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.config.schema import TrainSection
from runner.distributed.model.blocks import Call, ReplacedForwards, blocks_of
from runner.runtime import console
from runner.runtime.torch_internals import (
    compile_options,
    is_compiled_node,
    more_recompiles,
    recompiles_or_failure,
    weight_uses,
)

_DEEP = 16  # blocks. Beyond this, a graph of the whole model takes minutes to compile at every launch
_MOST_SHAPES = 64  # for each function, in an exact run


class Compiler:
    """Compiles the functions that a step calls. Validation stays eager, so its other shapes compile nothing.

    One graph of the whole task runs fastest. Where gathers or activation checkpoints stand between the blocks, and
    in a deep model, the blocks are compiled on their own, and those of one class and shape share their code.

    In an exact run the code must not depend on the layout. So it is always cut at the blocks, and made for each
    shape of input: code for any size would follow the shapes that this process happened to see first.
    """

    def __init__(self, task: nn.Module, train: TrainSection, forwards: ReplacedForwards) -> None:
        self.enabled = bool(train.compile)
        options = _options(train) if self.enabled else {}
        dynamic = False if train.exact else None  # None leaves it to torch
        self._compile = partial(torch.compile, options=options, dynamic=dynamic)
        self._cuda_graphs = bool(options.get("triton.cudagraphs"))
        self._compiled: dict[Call, Call] = {}
        self._blocks: list[nn.Module] = []  # those that are compiled on their own
        self._undo = ExitStack()
        if not self.enabled:
            return

        self._blocks = _blocks_to_compile(task, train, self._cuda_graphs)
        if train.exact:
            self._undo.enter_context(recompiles_or_failure(_MOST_SHAPES))
        if self._blocks:
            self._compile_blocks(forwards)

    def attach(self, parameters: list[nn.Parameter], forwards: ReplacedForwards) -> None:
        """Finish setting up for these trainable parameters, once the activation checkpoints are in place."""
        for block in self._blocks:  # the outer graph stops at a block, and does not take in a copy of its code
            forwards.wrap(block, torch.compiler.disable)
        if self._cuda_graphs:
            for parameter in parameters:
                hook = parameter.register_hook(_first_gradient_copier(parameter))
                self._undo.callback(hook.remove)

    def close(self) -> None:
        """Remove the hooks, and give torch's compiler its settings back."""
        self._undo.close()

    def compiled(self, function: Call) -> Call:
        """Return what to call in place of `function`. Ask once for each training micro-batch."""
        if not self.enabled:
            return function
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if function in self._compiled:
            return self._compiled[function]
        compiled: Call = self._compile(function)
        # A lambda is a new object in each step, so it is left to torch's own cache, which goes by its code.
        if not inspect.isfunction(function):
            self._compiled[function] = compiled
        return compiled

    def warn_if_mostly_eager(self, loss: Tensor) -> None:
        """Warn if the loss's autograd graph shows that under half of the weight matrices went through compiled code."""
        if not self.enabled:
            return
        used: set[Tensor] = set()
        compiled: set[Tensor] = set()
        for weight, is_compiled in _matrix_uses(loss):
            used.add(weight)
            if is_compiled:
                compiled.add(weight)
        if 2 * len(compiled) < len(used):
            console.warn(
                f"train.compile is on, but only {len(compiled)} of {len(used)} weight matrices are used in "
                "compiled code, and the rest runs eagerly. Run with TORCH_LOGS=graph_breaks,recompiles to see why."
            )

    def _compile_blocks(self, forwards: ReplacedForwards) -> None:
        shapes = set()
        for block in self._blocks:
            forwards.wrap(block, self._compiled_in_training)
            shapes.add(tuple(parameter.shape for parameter in block.parameters()))
        # Blocks of one class count against one limit, and each shape of block needs code of its own.
        self._undo.enter_context(more_recompiles(len(shapes)))

    def _compiled_in_training(self, forward: Call) -> Call:
        """Return a `forward` that runs compiled code while gradients are on, and eagerly otherwise."""
        compiled = self._compile(forward)

        def compiled_or_eager(*args: Any, **kwargs: Any) -> Any:
            function = compiled if torch.is_grad_enabled() else forward
            return function(*args, **kwargs)

        return compiled_or_eager


def _options(train: TrainSection) -> dict[str, Any]:
    """Return the `options` for `torch.compile`."""
    mode = train.compile if isinstance(train.compile, str) else "default"
    options = compile_options(mode)
    if options.get("triton.cudagraphs") and train.strategy == "fsdp":
        options["triton.cudagraphs"] = False
        console.warn(
            f"train.compile={train.compile} runs without CUDA graphs under fsdp, whose weights move at each gather."
        )
    if train.exact:
        options["deterministic"] = True  # else it picks among kernels by timing them
    # Inductor's own random numbers would give other dropout masks than the same config gets in debug mode.
    return options | {"fallback_random": True}


def _blocks_to_compile(task: nn.Module, train: TrainSection, cuda_graphs: bool) -> list[nn.Module]:
    """Return the blocks that are compiled on their own, or none if the task is compiled as one graph."""
    if train.exact:
        return blocks_of(task)
    blocks = _repeated_blocks(task)
    is_deep = len(blocks) > _DEEP and not cuda_graphs
    if train.strategy == "fsdp" or train.activation_checkpointing or is_deep:
        return blocks
    return []


def _repeated_blocks(task: nn.Module) -> list[nn.Module]:
    """Return the blocks that are made of other modules, and whose class has more than one such block."""
    blocks = [block for block in blocks_of(task) if list(block.children())]
    counts = Counter(type(block) for block in blocks)
    return [block for block in blocks if counts[type(block)] > 1]


def _first_gradient_copier(parameter: nn.Parameter) -> Call:
    """Return a hook that copies the gradient which is about to become the parameter's `.grad`.

    A `.grad` that is None would take over a CUDA graph's output buffer, which the next micro-batch overwrites.
    """

    def copy_if_first(gradient: Tensor | None) -> Tensor | None:
        if parameter.grad is None and gradient is not None:
            return gradient.clone()
        return None

    return copy_if_first


def _matrix_uses(loss: Tensor) -> Iterator[tuple[Tensor, bool]]:
    """Yield each use of a trainable matrix on the way to `loss`, and whether that use is in compiled code."""
    for weight, node in weight_uses(loss):
        if weight.ndim > 1:
            yield weight, is_compiled_node(node)
