"""A sketch of a sample: enough of its values to tell it from another, at a cost that does not follow its size.

A stream's cursor stores the digest of a sketch, so what goes into one is part of the checkpoint format.
"""

import itertools
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from runner.data.nested import attributes_of_batch_object, is_dense

Sketch = dict[str, NDArray[Any] | bytes]  # by field, such as ['image'] or [0]

_MOST_VALUES = 1024  # of a field
_MOST_FIELDS = 32  # of a container
_MOST_DEPTH = 4
_THUMBNAIL_SIZE = (16, 16)
_NEAREST_PIXEL = 0  # PIL's quickest way to resize


def sketch_of(sample: Any, row: int = 0, rows: int | None = None) -> Sketch:
    """Return the sketch of a sample or, if `rows` is given, of one `row` of a ready-made batch of that many."""
    sketch: Sketch = {}

    def add(path: str, value: Any, depth: int, rows: int | None) -> None:
        if isinstance(value, torch.Tensor | np.ndarray):
            if not is_dense(value):
                return
            if rows and value.shape[:1] == (rows,):
                value = value[row]
            sketch[path] = thinned(value)
        elif isinstance(value, int | float | np.number | np.bool_):
            sketch[path] = thinned(np.array(value))
        elif isinstance(value, str):
            sketch[path] = _evenly_spaced(value).encode(errors="replace")
        elif isinstance(value, bytes):
            sketch[path] = _evenly_spaced(value)
        elif depth > 0 and _is_list_of_scalars(value):  # at the top, such a list is the sample's fields
            if len(value) == rows:
                add(path, value[row], depth, rows=None)
            else:
                add(path, _as_array(value), depth, rows=None)
        elif _is_pil_image(value):
            thumbnail = value.resize(_THUMBNAIL_SIZE, _NEAREST_PIXEL)
            add(path, np.asarray(thumbnail), depth, rows=None)
        elif depth < _MOST_DEPTH:
            for key, item in itertools.islice(_fields_of(value), _MOST_FIELDS):
                add(f"{path}[{key!r}]", item, depth + 1, rows)

    is_one_field = isinstance(sample, list) and len(sample) > _MOST_FIELDS  # such as a list of tokens
    add("", sample, depth=1 if is_one_field else 0, rows=rows)
    return sketch


def thinned(array: torch.Tensor | NDArray[Any]) -> NDArray[Any] | bytes:
    """Return a copy of some of a dense array's values, from all over it."""
    if isinstance(array, torch.Tensor):
        tensor = array
        try:
            array = tensor.numpy()
        except (TypeError, RuntimeError):  # on a GPU, with a gradient, or of a type that NumPy lacks
            if tensor.is_meta or tensor.is_quantized:
                return b""
            flat = tensor.detach().reshape(-1)
            some = flat[:: _odd_stride(len(flat))]
            array = some.to("cpu", torch.complex64).real.numpy()

    whole = np.asarray(array)
    values = whole.flat[:: _odd_stride(whole.size)]
    if values.dtype.kind in "biuf":  # booleans, integers and floats
        return values
    scalars = [value for value in values.tolist() if isinstance(value, str | bytes | int | float | complex)]
    return repr(scalars).encode()


def digest_of(sketches: Iterable[Sketch], without: Collection[str] = ()) -> int:
    """Return 32 bits that follow from the sketches and their order, but not from the order of their fields.

    The fields in `without` are left out.
    """
    digest = 0
    for sketch in sketches:
        for field in sorted(sketch):
            if field not in without:
                digest = zlib.crc32(sketch[field], digest)  # type: ignore[arg-type]
    return digest


def _odd_stride(size: int) -> int:
    """Return the stride that thins out an array. It is odd, so that it does not pick a single column."""
    return (size // _MOST_VALUES) | 1


def _evenly_spaced(values: Any) -> Any:
    stride = len(values) // _MOST_VALUES + 1
    return values[::stride]


def _is_list_of_scalars(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], int | float | str)


def _is_pil_image(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.") and hasattr(value, "resize")


def _as_array(values: list[Any] | tuple[Any, ...]) -> NDArray[Any]:
    scalars = [value for value in _evenly_spaced(values) if isinstance(value, int | float | str)]
    return np.array(scalars)


def _fields_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return the parts of a container or a batch object, with their keys. A mapping's are sorted by key."""
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Mapping):
        keys = [key for key in value if isinstance(key, str | int)]
        return ((key, value[key]) for key in sorted(keys, key=str))
    return attributes_of_batch_object(value).items()
