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
from runner.runtime.torch_internals import compile_options, is_compiled_node, more_recompiles, recompiles_or_failure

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
        self._options = _options(train) if train.compile else {}
        self.enabled, self._cuda_graphs = bool(train.compile), bool(self._options.get("triton.cudagraphs"))
        self._compile = partial(torch.compile, options=self._options, dynamic=False if train.exact else None)
        self._compiled: dict[Call, Call] = {}
        self._undo = ExitStack()
        blocks = [] if not self.enabled else blocks_of(task) if train.exact else _repeated_blocks(task)
        if self.enabled and train.exact:
            self._undo.enter_context(recompiles_or_failure(_MOST_SHAPES))
        is_deep = len(blocks) > _DEEP and not self._cuda_graphs
        if blocks and (train.exact or train.strategy == "fsdp" or train.activation_checkpointing or is_deep):
            self._compile_blocks(blocks, forwards)
        else:
            blocks = []
        self._blocks = blocks

    def attach(self, parameters: list[nn.Parameter], forwards: ReplacedForwards) -> None:
        """Finish setting up, once the activation checkpoints are in place."""
        for block in self._blocks:  # the outer graph stops at a block, and does not take in a copy of its code
            forwards.wrap(block, torch.compiler.disable)
        for parameter in parameters if self._cuda_graphs else ():
            self._undo.callback(parameter.register_hook(_own_first_gradient(parameter)).remove)

    def close(self) -> None:
        self._undo.close()

    def compiled(self, function: Call) -> Call:
        """`function`, for one training micro-batch."""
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
        """A loss's autograd graph shows which weights went through compiled code."""
        if not self.enabled:
            return
        users = dict[Tensor, bool]()
        for weight, is_compiled in _weight_uses(loss):
            users[weight] = users.get(weight, False) or is_compiled
        if 2 * sum(users.values()) < len(users):
            console.warn(
                f"train.compile is on, but only {sum(users.values())} of {len(users)} weight matrices are used in "
                "compiled code, and the rest runs eagerly. Run with TORCH_LOGS=graph_breaks,recompiles to see why."
            )

    def _compile_blocks(self, blocks: list[nn.Module], forwards: ReplacedForwards) -> None:
        def in_training(forward: Call) -> Call:
            compiled = self._compile(forward)
            return lambda *args, **kwargs: (compiled if torch.is_grad_enabled() else forward)(*args, **kwargs)

        for block in blocks:
            forwards.wrap(block, in_training)
        # Blocks of one class count against one limit, and each shape of block needs code of its own.
        shapes = {tuple(parameter.shape for parameter in block.parameters()) for block in blocks}
        self._undo.enter_context(more_recompiles(len(shapes)))


def _options(train: TrainSection) -> dict[str, Any]:
    options = compile_options(train.compile if isinstance(train.compile, str) else "default")
    if options.get("triton.cudagraphs") and train.strategy == "fsdp":
        options["triton.cudagraphs"] = False
        console.warn(
            f"train.compile={train.compile} runs without CUDA graphs under fsdp, whose weights move at each gather."
        )
    if train.exact:
        options["deterministic"] = True  # else it picks among kernels by timing them
    # Inductor's own random numbers would give other dropout masks than the same config gets in debug mode.
    return options | {"fallback_random": True}


def _repeated_blocks(task: nn.Module) -> list[nn.Module]:
    blocks = [block for block in blocks_of(task) if next(block.children(), None) is not None]
    counts = Counter(map(type, blocks))
    return [block for block in blocks if counts[type(block)] > 1]


def _own_first_gradient(parameter: nn.Parameter) -> Call:
    """A `.grad` that is None would take over a CUDA graph's output buffer, which the next micro-batch overwrites."""
    return lambda gradient: gradient.clone() if parameter.grad is None and gradient is not None else None


def _weight_uses(loss: Tensor) -> Iterator[tuple[Tensor, bool]]:
    """Each use of a trainable matrix on the way to `loss`, and whether that use is in compiled code."""
    pending: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        for source, _ in node.next_functions:
            if isinstance(weight := getattr(source, "variable", None), nn.Parameter):
                if weight.ndim > 1:
                    yield weight, is_compiled_node(node)
            elif source is not None and source not in seen:
                seen.add(source)
                pending.append(source)
