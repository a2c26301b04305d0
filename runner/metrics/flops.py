"""The two figures behind model FLOP utilisation: what a pass takes, and what the device could do."""

from typing import Any

import torch

from runner.backends.base import Backend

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
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    column = {"tf32": 1, "fp32": 2}.get(config.train.precision, 0)
    return 1e12 * (config.log.peak_tflops or next((row[column] for key, row in _PEAKS.items() if key in name), 0))


def count_flops(backend: Backend, data: Any) -> int:
    """In a pass of its own, since counting changes which kernels run. Backward is taken as twice forward."""
    from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

    def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
        return sdpa_flop_count(query, key, value)

    uncounted = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    counter = FlopCounterMode(display=False, custom_mapping=uncounted)
    with counter, torch.no_grad(), backend.buffers.preserved():
        backend.forward(backend.task, data)
    return 3 * int(counter.get_total_flops())
