"""The Python side of CUDA, which a CPU build of torch lacks. torch calls `install` at the end of its own import."""

import contextlib
import warnings
from types import SimpleNamespace

import torch
import torch.cuda.nccl
import torch.distributed as dist

from tests.support.simulated_gpu import COUNT, MEMORY_BYTES, native, operators

NAME = "Simulated GPU"
CAPABILITY = (9, 0)

_library = native.load()
_sync_debug_mode = "default"


def install():
    if torch.backends.cuda.is_built():
        raise RuntimeError("The simulated GPU needs a CPU-only build of torch. On a real GPU, run `pytest tests/gpu`.")
    _library.install(COUNT, _on_host_wait)
    _library.set_cap_bytes(MEMORY_BYTES)
    _install_devices()
    _install_streams()
    _install_memory()
    _install_generators()
    _install_nccl()
    operators.install()


def _index(device=None):
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    return torch._C._accelerator_getDeviceIndex() if device is None else device


def _do_nothing(*args, **kwargs):
    pass


# Devices


def _install_devices():
    cuda = torch.cuda
    cuda._initialized = True
    cuda.is_available = lambda: COUNT > 0
    cuda.device_count = cuda.random.device_count = lambda: COUNT
    cuda.current_device = cuda.random.current_device = _index
    cuda.set_device = lambda device: torch._C._accelerator_setDeviceIndex(_index(device))
    cuda._exchange_device = _exchange_device
    cuda._maybe_exchange_device = lambda index: _exchange_device(index)  # dynamo needs two distinct functions
    cuda.get_device_properties = _properties
    cuda.get_device_name = lambda device=None: NAME
    cuda.get_device_capability = lambda device=None: CAPABILITY
    cuda.is_bf16_supported = lambda including_emulation=True: True
    cuda.nvtx.range_push = cuda.nvtx.range_pop = _do_nothing


def _exchange_device(index):
    previous = _index()
    torch._C._accelerator_setDeviceIndex(index)
    return previous


def _properties(device=None):
    major, minor = CAPABILITY
    return SimpleNamespace(
        name=NAME,
        uuid=_index(device),
        major=major,
        minor=minor,
        total_memory=MEMORY_BYTES,
        multi_processor_count=1,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


# Streams, events and the host's waits


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, device=torch.device("cuda", _index(device)))


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def _install_streams():
    cuda = torch.cuda
    cuda.Stream = Stream
    cuda.Event = Event
    cuda.stream = _on_stream
    cuda.set_stream = torch._C._accelerator_setStream
    cuda.current_stream = lambda device=None: torch._C._accelerator_getStream(_index(device))
    cuda.default_stream = lambda device=None: Stream(stream_id=0, device_index=_index(device), device_type=1)
    cuda.is_current_stream_capturing = lambda: False
    cuda.synchronize = lambda device=None: torch._C._accelerator_synchronizeDevice(_index(device))
    cuda.get_sync_debug_mode = lambda: _sync_debug_mode
    cuda.set_sync_debug_mode = _set_sync_debug_mode


@contextlib.contextmanager
def _on_stream(stream):
    with stream or contextlib.nullcontext():
        yield


def _set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = mode


@native.HostWaitHandler
def _on_host_wait(cause):
    if _sync_debug_mode == "warn":
        warnings.warn(f"called a synchronizing CUDA operation: {cause.decode()}", stacklevel=2)
    return _sync_debug_mode == "error"


# Memory. Nothing is cached, so what is reserved is what is allocated.


def _install_memory():
    cuda = torch.cuda
    cuda.memory_allocated = cuda.memory_reserved = lambda device=None: _library.get_allocated_bytes()
    cuda.max_memory_allocated = cuda.max_memory_reserved = lambda device=None: _library.get_peak_bytes()
    cuda.reset_peak_memory_stats = lambda device=None: _library.reset_peak_bytes()
    cuda.mem_get_info = lambda device=None: (MEMORY_BYTES - _library.get_allocated_bytes(), MEMORY_BYTES)
    cuda.set_per_process_memory_fraction = _set_memory_fraction
    cuda.get_per_process_memory_fraction = lambda device=None: 1.0
    cuda.memory_stats = lambda device=None: {}
    cuda.empty_cache = _do_nothing
    torch.UntypedStorage.resize_ = _resize_storage
    torch.UntypedStorage.clone = _clone_storage


def _set_memory_fraction(fraction, device=None):
    _library.set_cap_bytes(int(fraction * MEMORY_BYTES))
    torch.cuda.get_per_process_memory_fraction = lambda device=None: fraction


def _resize_storage(storage, size, resize_on_cpu=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return resize_on_cpu(storage, size)
    failure = _library.resize_storage(storage._cdata, size)
    if failure:
        error = torch.OutOfMemoryError if b"out of memory" in failure else RuntimeError
        raise error(failure.decode())
    return storage


def _clone_storage(storage, clone_on_cpu=torch.UntypedStorage.clone):
    if storage.device.type != "cuda":
        return clone_on_cpu(storage)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


# Generators and NCCL


def _install_generators():
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(COUNT))
    for generator in torch.cuda.default_generators:
        _library.add_default_generator(generator._cdata)


def _install_nccl():
    """A group that is called "nccl" is one of gloo's, and takes only CUDA tensors."""
    configure = dist.BackendConfig.__init__

    def configure_with_gloo(config, backend):
        configure(config, "cuda:gloo" if backend == "nccl" else backend)

    dist.BackendConfig.__init__ = configure_with_gloo
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    dist.distributed_c10d.default_pg_nccl_timeout = dist.default_pg_timeout
    dist.Backend.backend_type_map["nccl"] = dist.ProcessGroup.BackendType.GLOO
