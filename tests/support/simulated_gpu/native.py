"""Builds the C++ in csrc/ for the installed torch, and loads it."""

import ctypes
import hashlib
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).parent / "csrc"
BUILD = Path(__file__).parent / "build"

HostWaitHandler = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)


def load():
    library = ctypes.CDLL(str(build()))
    library.install.argtypes = [ctypes.c_int, HostWaitHandler]
    library.add_default_generator.argtypes = [ctypes.c_void_p]
    library.resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    library.resize_storage.restype = ctypes.c_char_p
    library.get_allocated_bytes.restype = ctypes.c_int64
    library.get_peak_bytes.restype = ctypes.c_int64
    library.set_cap_bytes.argtypes = [ctypes.c_int64]
    return library


def build():
    """Return the library's path. It is compiled once for each version of the sources and of torch."""
    digest = hashlib.sha256(torch.__version__.encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    library = BUILD / f"{digest.hexdigest()[:12]}.so"
    BUILD.mkdir(exist_ok=True)
    with FileLock(BUILD / "lock"):
        if not library.exists():
            torch_folder = Path(torch.__file__).parent
            unfinished = library.with_suffix(".partial")
            compiling = ["-std=c++20", "-O1", "-fPIC", "-isystem", torch_folder / "include"]
            linking = ["-shared", "-L", torch_folder / "lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *compiling, SOURCES / "library.cpp", *linking, "-o", unfinished], check=True)
            unfinished.replace(library)
    return library
