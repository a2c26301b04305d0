"""What this process computes with: its device and its libraries."""

import platform
from contextlib import suppress
from importlib import metadata

import torch


def device_name(device: torch.device) -> str:
    """Return the kind of a device, as far as that decides which kernels run."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"a CPU ({torch.backends.cpu.get_cpu_capability()})"


def library_versions() -> dict[str, str]:
    """Return the versions of Python, Lockstep and the libraries that it computes with."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}  # with its CUDA version
    for name in ("lockstep", "accelerate", "deepspeed", "numpy", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
