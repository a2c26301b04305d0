"""The two figures behind model FLOP utilisation: what a pass takes, and what the device could do."""

from typing import Any

import torch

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


def peak_flops(backend: Backend) -> float:
    """One device's peak, or 0 when it is not known."""
    config, device = backend.config, backend.world.device
    if config.log.peak_tflops is not None:
        return 1e12 * config.log.peak_tflops
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    column = {"tf32": 1, "fp32": 2}.get(config.train.precision, 0)
    return 1e12 * next((row[column] for key, row in _PEAKS.items() if key in name), 0)


def count_flops(backend: Backend, data: Any) -> int:
    """In a pass of its own, since counting changes which kernels run. Backward is taken as twice forward."""
    from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

    def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
        return sdpa_flop_count(query, key, value)

    uncounted = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    counter = FlopCounterMode(display=False, custom_mapping=uncounted)
    try:
        with counter, torch.no_grad(), backend.buffers.preserved():
            backend.forward(backend.task, copied(data))
    except Exception as error:  # such as from a forward that takes gradients itself
        advice = "Set log.peak_tflops=0 to do without the pass that counts FLOPs, which has no gradients."
        if backend.shards_weights:  # the strategy is left in the middle of a pass
            error.add_note(advice)
            raise
        console.warn(f"perf/mfu is left out after {error!r}. {advice}")
        return 0
    return 3 * int(counter.get_total_flops())
