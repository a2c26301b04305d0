"""The two figures behind model FLOP utilisation: what a pass takes, and what the device could do."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runner import console
from runner.backends.base import Backend
from runner.data.nested import copied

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


def count_flops(backend: Backend, data: Any) -> int:
    """The FLOPs of one micro-batch, or 0 if they cannot be counted. Backward is taken as twice forward.

    It takes a forward pass of its own, without gradients, since counting changes which kernels run. Collective where
    the weights are sharded.
    """
    counter, errors = _Counter(), list[Exception]()

    def counted(data: Any) -> None:
        try:  # in here, so that the strategy ends the pass in its usual way
            with counter:
                backend.task(copied(data))
        except Exception as error:  # such as from a forward that takes gradients itself
            errors.append(error)

    with torch.no_grad(), backend.buffers.preserved():
        backend.forward(counted, data)
    if error := next(iter(errors), counter.error):
        backend.weights_changed()
        advice = "Set log.peak_tflops=0 to do without the pass that counts FLOPs, which has no gradients."
        console.warn(f"perf/mfu is left out after {error!r}. {advice}")
        return 0
    return 3 * counter.total


class _Counter(TorchDispatchMode):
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
    from torch.utils.flop_counter import flop_registry

    if operator.__name__.startswith(("_scaled_dot_product_", "flex_attention")):
        # torch has no formula for the CPU's kernel, and before 2.13 none for fewer key heads than query heads.
        query, key, value = (each.shape for each in args[:3])
        return int(2 * query[:-1].numel() * key[-2] * (query[-1] + value[-1]))
    return int(flop_registry[operator](*args, **kwargs, out_val=result)) if operator in flop_registry else 0
