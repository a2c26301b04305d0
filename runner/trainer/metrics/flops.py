"""The two figures behind model FLOP utilisation: what a micro-batch takes, and what the device could do."""

from typing import Any, NamedTuple

import torch

from runner.data.batch import SyncedBatch
from runner.distributed.engine import Engine
from runner.distributed.world import World
from runner.runtime import console
from runner.runtime.torch_internals import DispatchMode, flop_formula, in_fake_mode
from runner.tasks.task import has_backward


class _Peak(NamedTuple):
    """A GPU's dense TFLOP/s, as NVIDIA gives them."""

    half: float  # bf16 or fp16
    tf32: float
    fp32: float


# By a part of the device's name. The first that matches counts.
_PEAKS = {
    "H100 PCIe": _Peak(756, 378, 51),
    "H100 NVL": _Peak(835, 417, 60),
    "H200 NVL": _Peak(835, 417, 60),
    "H100": _Peak(989, 494, 67),
    "H200": _Peak(989, 494, 67),
    "A100": _Peak(312, 156, 19.5),
    "L40S": _Peak(362, 183, 91.6),
    "V100": _Peak(125, 15.7, 15.7),
}
_GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")  # of a mixture's experts


def peak_flops(device: torch.device, precision: str) -> float:
    """Return the most FLOP/s that one device can do at this precision, or 0 when that is not known."""
    if device.type != "cuda":
        return 0.0
    device_name = torch.cuda.get_device_name(device)
    for model, peak in _PEAKS.items():
        if model in device_name:
            by_precision = {"tf32": peak.tf32, "fp32": peak.fp32}
            return 1e12 * by_precision.get(precision, peak.half)
    return 0.0


def count_flops(engine: Engine, batch: SyncedBatch, world: World) -> float:
    """Return the FLOPs of training for each unit of a batch's weight, or 0 if they cannot be counted. Collective.

    It takes a forward call of its own, without gradients, since counting changes which kernels run. The backward pass
    is taken as twice that. All processes' counts are added up, since they may share a micro-batch or a layer's experts.
    """
    counter = _FlopCounter(copies_of_experts=world.tensor.size)

    def counted(data: Any) -> None:
        try:  # in here, so that the engine ends the call in its usual way
            with counter:
                engine.model.task(data)
        except Exception as error:  # such as from a forward that takes gradients itself
            counter.error = repr(error)

    weight = engine.dry_run(batch, counted)
    totals, weights, errors = zip(*world.gather((counter.total, weight, counter.error)), strict=True)
    if error := next(filter(None, errors), None):
        way_out = "Set log.peak_tflops=0 to do without the forward call that counts FLOPs, which has no gradients."
        console.warn(f"perf/mfu is left out after {error}. {way_out}")
        return 0.0
    total = sum(total for total, weight in zip(totals, weights, strict=True) if weight)  # not the dummies'
    return float(total * world.data.stride / sum(weights)) if total else 0.0


class _FlopCounter(DispatchMode):
    """Adds up the FLOPs of the operators in a `with` block and of their backward pass, by torch's formulas.

    torch's `FlopCounterMode` raises in the middle of the forward call when a formula fails, or at a higher-order
    operator that it does not know. The other processes would then wait for this one. So this keeps the `error`, and
    lets the call go on.
    """

    supports_higher_order_operators = True

    def __init__(self, copies_of_experts: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._copies_of_experts = copies_of_experts  # processes that repeat each other's work there, which counts once
        self.total = 0.0
        self.error = ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # a DTensor's operation comes back as one on this process's piece
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if in_fake_mode():  # DTensor tries each new operation out on fake tensors of the whole shape
            return result
        try:
            operator = getattr(func, "overloadpacket", func)  # a higher-order operator has no overloads
            flops = _flops_of(operator, args, kwargs, result) * (3 if has_backward() else 1)
            self.total += flops / (self._copies_of_experts if operator.__name__ in _GROUPED_PRODUCTS else 1)
        except Exception as error:
            self.error = repr(error)
        return result


def _flops_of(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Return the FLOPs of one call of an operator, or 0 if there is no formula for it."""
    if operator.__name__.startswith(("_scaled_dot_product_", "flex_attention")):
        # torch has no formula for the CPU's kernel, and before 2.13 none for fewer key heads than query heads.
        query, key, value = args[:3]
        scores = query.shape[:-1].numel() * key.shape[-2]
        return int(2 * scores * (query.shape[-1] + value.shape[-1]))
    if operator.__name__ in _GROUPED_PRODUCTS:  # each row meets one expert's matrix
        return int(2 * result.numel() * args[0].shape[-1])
    formula = flop_formula(operator)
    if formula is None:
        return 0
    return int(formula(*args, **kwargs, out_val=result))
