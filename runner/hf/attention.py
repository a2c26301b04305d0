"""Attention with no dense mask, wherever `is_causal` or the documents' lengths say the same.

To see whether it can do without a mask, transformers reads the batch's values. That makes the host wait for the GPU,
and compiled code cannot do it at all, so it always gets a mask, which rules out the flash kernel. Here the host looks
at a micro-batch before it is copied, and the model is told the answer.

A stand-in for the mask also takes over each call of attention, which is how sequences are split over processes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from runner.parallel import attend, piece_of
from runner.runtime.errors import InputError
from runner.tasks.task import IGNORED

# The key under which a micro-batch has the bounds of its documents, with its rows laid end to end.
BOUNDS = "document bounds"
_PLAIN_KEYS = {"input_ids", "labels", "attention_mask", "position_ids"}
_WIDEST_FLASH_HEAD = 256
LONGEST_DENSE = 1024  # tokens in a row. Up to here, one call with a dense mask is quicker than one for each document

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of the row, the head, the query and the key


def document_bounds(batch: Mapping[str, Any], labels: Tensor) -> Tensor | None:
    """Return where each document starts and where the last ends, or None if that does not say all that a mask would.

    Padding at the end of a row needs no mask: no earlier token sees it, and what it sees itself predicts nothing.
    """
    tokens = batch["input_ids"]
    is_plain = batch.keys() <= _PLAIN_KEYS and all(value.shape == tokens.shape for value in batch.values())
    if not is_plain or tokens.ndim != 2:
        return None
    starts = torch.zeros_like(tokens, dtype=torch.bool)
    starts[:, 0] = True
    if "attention_mask" in batch:
        is_padding = batch["attention_mask"] == 0
        next_token_counts = ~is_padding[:, 1:] | (labels[:, 1:] != IGNORED)
        if (is_padding[:, :-1] & next_token_counts).any():
            return None
    elif "position_ids" in batch:
        starts[:, 1:] = batch["position_ids"].diff() != 1
    start_indices = starts.flatten().nonzero()[:, 0]
    return functional.pad(start_indices, (0, 1), value=tokens.numel()).int()


@contextmanager
def masks_spared(model: Any, batch: Mapping[str, Tensor], context: DeviceMesh | None) -> Iterator[dict[str, Tensor]]:
    """Yield the model's inputs for a micro-batch. Within the `with` block, a mask is made only where a layer needs one.

    With a `context`, the inputs are this process's piece of each row.
    """
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    inputs = {name: value for name, value in batch.items() if name != BOUNDS}
    if BOUNDS not in batch and context is None:
        yield inputs
        return
    tokens = inputs["input_ids"]
    length = tokens.shape[1]
    documents = None
    if BOUNDS in batch and len(batch[BOUNDS]) - 1 > len(tokens):
        documents = _Documents(batch[BOUNDS], inputs["position_ids"])
    padding = None if BOUNDS in batch else inputs.get("attention_mask")
    # Any other model may work on its mask, and so needs a real one.
    passes_mask_on = (tokens.is_cuda or length > LONGEST_DENSE) and model.is_backend_compatible()
    if context is not None:
        inputs = _piece_of_inputs(inputs, context)
    if "attention_mask" not in inputs:  # without one, transformers would read the positions
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    # transformers finds the mask's maker in this one table, by the attention's name. An entry under another name would
    # leave other models alone, but models also choose their own code by the name "sdpa".
    ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = _MaskMaker(length, documents, padding, passes_mask_on, context)
    try:
        yield inputs
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]


def _piece_of_inputs(inputs: dict[str, Tensor], context: DeviceMesh) -> dict[str, Tensor]:
    tokens = inputs["input_ids"]
    for name, value in inputs.items():
        if name not in _PLAIN_KEYS or value.shape != tokens.shape:
            raise InputError(
                f"train.parallel.context cannot split the batch's {name}. It takes {', '.join(sorted(_PLAIN_KEYS))}, "
                "each with a value for every token."
            )
    positions = inputs.get("position_ids", torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens))
    return {"input_ids": piece_of(tokens, context), "position_ids": piece_of(positions, context)}


class _Documents:
    """The documents of packed rows."""

    def __init__(self, bounds: Tensor, positions: Tensor) -> None:
        self.bounds = bounds
        self.positions = positions

    @cached_property
    def numbers(self) -> Tensor:
        """For each token, the number of its document in its row."""
        return functional.pad((self.positions.diff() != 1).cumsum(1), (1, 0))

    @cached_property
    def lengths(self) -> list[int]:
        """Those of all rows' documents, one row after the other. It waits for the device."""
        return self.bounds.diff().tolist()

    @cached_property
    def dense(self) -> Tensor:
        """The mask written out: a token sees itself and the earlier tokens of its document."""
        return (self.numbers[:, None, :, None] == self.numbers[:, None, None, :]).tril()

    def within_documents(self, mask_function: MaskFunction) -> MaskFunction:
        """Return a mask function that applies `mask_function` within each document, and hides all other documents."""
        positions = self.positions
        numbers = self.numbers

        def packed(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_same_document = numbers[row, query] == numbers[row, key]
            return mask_function(row, head, positions[row, query], positions[row, key]) & is_same_document

        return packed


class _Mask:
    """Stands in for a mask, and has `attention` called in place of `scaled_dot_product_attention`."""

    ndim = 1

    def __init__(self, attention: Callable[..., Tensor]) -> None:
        self.attention = attention

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.scaled_dot_product_attention:
            return NotImplemented
        return _call_attention(*args, **kwargs)


def _call_attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: _Mask, **options: Any) -> Tensor:
    options.pop("is_causal", None)
    return attn_mask.attention(query, key, value, **options)


def _attend_over_processes(
    attention: Callable[..., Tensor], length: int, context: DeviceMesh, *pieces: Tensor, **options: Any
) -> Tensor:
    """Compute `attention` over the whole rows, of which the query, the key and the value are this process's pieces."""

    def without_padding(*padded: Tensor) -> Tensor:
        padding = padded[0].shape[2] - length
        if not padding:
            return attention(*padded, **options)
        output = attention(*(part[:, :, :length] for part in padded), **options)
        return functional.pad(output, (0, 0, 0, padding))

    query, key, value = pieces
    return attend(without_padding, query, key, value, context)


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True, **options)


def _attend_in_window(
    mask_function: MaskFunction, window: int, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Tensor:
    """Compute attention that sees less than `window` tokens back, a block at a time, so that each mask is small."""
    length = query.shape[2]
    indices = torch.arange(length, device=query.device)
    rows = torch.arange(len(query), device=query.device)[:, None, None, None]
    outputs = []
    for start in range(0, length, window):
        asking = slice(start, start + window)
        seen = slice(max(0, start - window), start + window)
        mask = mask_function(rows, indices[:1], indices[asking, None], indices[None, seen])
        parts = (query[:, :, asking], key[:, :, seen], value[:, :, seen])
        outputs.append(functional.scaled_dot_product_attention(*parts, mask, **options))
    return torch.cat(outputs, 2)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_one_by_one(documents: _Documents, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    rows, heads, length, _ = query.shape
    parts = [part.transpose(1, 2).flatten(0, 1).split(documents.lengths) for part in (query, key, value)]
    outputs = []
    for document in zip(*parts, strict=True):
        one_row = [part.transpose(0, 1)[None] for part in document]
        outputs.append(_attend_causally(*one_row, **options)[0].transpose(0, 1))
    return torch.cat(outputs).view(rows, length, heads, -1).transpose(1, 2)


def _attend_in_documents(documents: _Documents, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Compute causal attention within each document, with flash's varlen kernel if that fits."""
    dtype = query.dtype
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
    rows, _, length, width = query.shape
    fits_flash = (
        query.is_cuda
        and dtype in (torch.bfloat16, torch.float16)
        and query.shape == key.shape == value.shape
        and width % 8 == 0
        and width <= _WIDEST_FLASH_HEAD
        and not options.get("dropout_p")
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )
    if not fits_flash and length > LONGEST_DENSE:
        return _attend_one_by_one(documents, query, key, value, **options)  # type: ignore[no-any-return]
    if not fits_flash:
        return functional.scaled_dot_product_attention(query, key, value, documents.dense, **options)

    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (part.transpose(1, 2).flatten(0, 1).to(dtype) for part in (query, key, value))
    bounds = documents.bounds
    output = varlen_attn(
        query, key, value, bounds, bounds, length, length, scale=options.get("scale"), window_size=(-1, 0)
    )
    assert isinstance(output, Tensor)
    return output.view(rows, length, -1, width).transpose(1, 2)


@dataclass
class _MaskMaker:
    """Takes the place of transformers' `sdpa_mask` for one micro-batch, whose whole rows have this `length`."""

    length: int
    documents: _Documents | None
    padding: Tensor | None  # the attention mask, if it hides tokens that a later one would see
    passes_mask_on: bool  # whether the model does nothing with a mask but give it to attention
    context: DeviceMesh | None

    def __call__(self, **request: Any) -> Any:
        is_causal = request.get("allow_is_causal_skip", True) and request.get("q_length") in (
            None,
            request["kv_length"],
        )
        window = request.get("local_size")
        if window is not None and self.length < window:
            window = None
        if self.context is not None:
            if not is_causal:
                raise InputError("train.parallel.context cannot be used with this model, whose masks are its own.")
            attention = self._attention(request, window)
            return _Mask(partial(_attend_over_processes, attention, self.length, self.context))
        if is_causal and window is None and self.documents is None:
            return None
        if is_causal and self.passes_mask_on and (window is None or self.length > LONGEST_DENSE):
            return _Mask(self._attention(request, window))
        return self._dense(request)

    def _attention(self, request: dict[str, Any], window: int | None) -> Callable[..., Tensor]:
        """Return the function that computes attention over whole rows."""
        if self.padding is not None:
            whole = {"q_length": self.length, "kv_length": self.length, "attention_mask": self.padding.bool()}
            return partial(functional.scaled_dot_product_attention, attn_mask=self._dense(request | whole))
        if window is not None:
            return partial(_attend_in_window, self._mask_function(request), window)
        if self.documents is not None:
            return partial(_attend_in_documents, self.documents)
        return _attend_causally

    def _mask_function(self, request: dict[str, Any]) -> MaskFunction:
        from transformers.masking_utils import causal_mask_function

        mask_function: MaskFunction = request.get("mask_function", causal_mask_function)
        return mask_function if self.documents is None else self.documents.within_documents(mask_function)

    def _dense(self, request: dict[str, Any]) -> Any:
        from transformers.masking_utils import sdpa_mask

        never_skipped = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return sdpa_mask(**request | never_skipped | {"mask_function": self._mask_function(request)})
