"""A sketch of a sample: enough of its values to tell it from another, at a cost that does not follow its size."""

import dataclasses
import itertools
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Sketch = dict[str, NDArray[Any] | bytes]  # by field, such as ['image'] or [0]
_MOST_VALUES = 1024  # of a field
_MOST_FIELDS = 32  # of a container
_DEEPEST = 4


def sketch_of(sample: Any, row: int = 0, rows: int | None = None) -> Sketch:
    """The sketch of a sample or, if `rows` is given, of one `row` of a ready-made batch of that many."""
    sketch: Sketch = {}

    def add(path: str, value: Any, depth: int, rows: int | None) -> None:
        if isinstance(value, torch.Tensor | np.ndarray):
            if getattr(value, "layout", torch.strided) == torch.strided and not getattr(value, "is_nested", False):
                sketch[path] = thinned(value[row] if rows and value.shape[:1] == (rows,) else value)
        elif isinstance(value, int | float | np.number | np.bool_):
            sketch[path] = thinned(np.array(value))
        elif isinstance(value, str | bytes):
            part = value[:: len(value) // _MOST_VALUES + 1]
            sketch[path] = part.encode(errors="replace") if isinstance(part, str) else part
        elif depth and isinstance(value, list | tuple) and value and isinstance(value[0], int | float | str):
            add(path, value[row] if len(value) == rows else _as_array(value), depth, None)
        elif type(value).__module__.startswith("PIL.") and hasattr(value, "resize"):
            add(path, np.asarray(value.resize((16, 16), 0)), depth, None)
        elif depth < _DEEPEST:
            for key, item in itertools.islice(_fields(value), _MOST_FIELDS):
                add(f"{path}[{key!r}]", item, depth + 1, rows)

    is_long = isinstance(sample, list) and len(sample) > _MOST_FIELDS  # then it is a field itself, such as tokens
    add("", sample, int(is_long), rows)
    return sketch


def thinned(array: torch.Tensor | NDArray[Any]) -> NDArray[Any] | bytes:
    """A copy of some of a dense array's values, from all over it."""
    if isinstance(tensor := array, torch.Tensor):
        try:
            array = tensor.numpy()
        except (TypeError, RuntimeError):  # on a GPU, with a gradient, or of a type that NumPy lacks
            if tensor.is_meta or tensor.is_quantized:
                return b""
            flat = tensor.detach().reshape(-1)
            array = flat[:: len(flat) // _MOST_VALUES | 1].to("cpu", torch.complex64).real.numpy()
    values = (whole := np.asarray(array)).flat[:: whole.size // _MOST_VALUES | 1]  # odd, so that it is not one column
    if values.dtype.kind in "biuf":
        return values
    return repr([each for each in values.tolist() if isinstance(each, str | bytes | int | float | complex)]).encode()


def digest_of(sketches: Iterable[Sketch], without: Collection[str] = ()) -> int:
    """32 bits that follow from the sketches and their order, but not from the order of their fields."""
    digest = 0
    for sketch in sketches:
        for field in sorted(sketch):
            if field not in without:
                digest = zlib.crc32(sketch[field], digest)  # type: ignore[arg-type]
    return digest


def _as_array(values: list[Any] | tuple[Any, ...]) -> NDArray[Any]:
    some = [each for each in values[:: len(values) // _MOST_VALUES + 1] if isinstance(each, int | float | str)]
    return np.array(some)


def _fields(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Mapping):
        keys = (key for key in value if isinstance(key, str | int))
        return ((key, value[key]) for key in sorted(keys, key=str))
    if dataclasses.is_dataclass(value) or callable(getattr(value, "to", None)):
        return getattr(value, "__dict__", {}).items()
    return ()
