"""The two figures behind model FLOP utilisation: what a micro-batch takes, and what the device could do."""

from typing import Any

import torch

from runner.data.batch import SyncedBatch
from runner.distributed.engine import Engine
from runner.runtime import console
from runner.runtime.torch_internals import DispatchMode, flop_formula

# Dense TFLOP/s as NVIDIA gives them, for bf16 or fp16, tf32 and fp32. The first name that matches counts.
_PEAKS = {
    "H100 PCIe": (756, 378, 51),
    "H100 NVL": (835, 417, 60),
    "H200 NVL": (835, 417, 60),
    "H100": (989, 494, 67),
    "H200": (989, 494, 67),
    "A100": (312, 156, 19.5),
    "L40S": (362, 183, 91.6),
    "V100": (125, 15.7, 15.7),
}


def peak_flops(device: torch.device, precision: str) -> float:
    """One device's peak, or 0 when it is not known."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    column = {"tf32": 1, "fp32": 2}.get(precision, 0)
    return 1e12 * next((row[column] for key, row in _PEAKS.items() if key in name), 0)


def count_flops(engine: Engine, batch: SyncedBatch) -> float:
    """The FLOPs of training, for each unit of a batch's weight, or 0 if they cannot be counted. Collective.

    It takes a forward call of its own, without gradients, since counting changes which kernels run. The backward pass
    is taken as twice that.
    """
    counter = _Counter()

    def counted(data: Any) -> None:
        try:  # in here, so that the engine ends the call in its usual way
            with counter:
                engine.model.task(data)
        except Exception as error:  # such as from a forward that takes gradients itself
            counter.error = error

    weight = engine.dry_run(batch, counted)
    if counter.error:
        way_out = "Set log.peak_tflops=0 to do without the forward call that counts FLOPs, which has no gradients."
        console.warn(f"perf/mfu is left out after {counter.error!r}. {way_out}")
        return 0.0
    return 3 * counter.total / weight if weight else 0.0


class _Counter(DispatchMode):
    """torch's formulas, without its counter's habit of raising: the other processes would wait for this one."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.total = 0
        self.error: Exception | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        try:
            self.total += _flops_of(getattr(func, "overloadpacket", func), args, kwargs or {}, result)
        except Exception as error:
            self.error = error
        return result


def _flops_of(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if operator.__name__.startswith(("_scaled_dot_product_", "flex_attention")):
        # torch has no formula for the CPU's kernel, and before 2.13 none for fewer key heads than query heads.
        query, key, value = (each.shape for each in args[:3])
        return int(2 * query[:-1].numel() * key[-2] * (query[-1] + value[-1]))
    formula = flop_formula(operator)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0
