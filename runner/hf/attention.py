"""Attention with no dense mask, wherever `is_causal` or the documents' lengths say the same.

To see whether it can do without a mask, transformers reads the batch's values. That makes the host wait for the GPU,
and compiled code cannot do it at all, so it always gets a mask, which rules out the flash kernel. Here the host looks
at a micro-batch before it is copied, and the model is told the answer.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.tasks.task import IGNORED

# The key under which a micro-batch has the bounds of its documents, with its rows laid end to end.
BOUNDS = "document bounds"
_PLAIN_KEYS = {"input_ids", "labels", "attention_mask", "position_ids"}
_WIDEST_FLASH_HEAD = 256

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
def masks_spared(model: Any, batch: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Yield the model's inputs for a micro-batch. Within the context, a mask is made only where a layer needs one."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    inputs = {name: value for name, value in batch.items() if name != BOUNDS}
    if BOUNDS not in batch:
        yield inputs
        return
    tokens = inputs["input_ids"]
    if "attention_mask" not in inputs:  # without one, transformers would read the positions
        inputs["attention_mask"] = torch.ones_like(tokens)
    documents = None
    document_count = len(batch[BOUNDS]) - 1
    if document_count > len(tokens):
        documents = _Documents(batch[BOUNDS], inputs["position_ids"])
    # Any other model may work on its mask, and so needs a real one.
    passes_mask_on = tokens.is_cuda and model.is_backend_compatible()
    # transformers finds the mask's maker in this one table, by the attention's name. An entry under another name would
    # leave other models alone, but models also choose their own code by the name "sdpa".
    ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = _MaskMaker(documents, passes_mask_on)
    try:
        yield inputs
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]


class _Documents:
    """Stands in for the causal mask of packed rows, and turns `scaled_dot_product_attention` into flash's varlen."""

    ndim = 1

    def __init__(self, bounds: Tensor, positions: Tensor) -> None:
        self.bounds = bounds
        self.positions = positions

    @cached_property
    def numbers(self) -> Tensor:
        """For each token, the number of its document in its row."""
        return functional.pad((self.positions.diff() != 1).cumsum(1), (1, 0))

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

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.scaled_dot_product_attention:
            return NotImplemented
        return _attend(*args, **kwargs)


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: _Documents, **options: Any) -> Tensor:
    """Compute causal attention within each document: with flash's varlen kernel if that fits, or with a dense mask."""
    dtype = query.dtype
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
    rows, _, length, width = query.shape
    fits_flash = (
        dtype in (torch.bfloat16, torch.float16)
        and query.shape == key.shape == value.shape
        and width % 8 == 0
        and width <= _WIDEST_FLASH_HEAD
        and not options.get("dropout_p")
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )
    if not fits_flash:
        return functional.scaled_dot_product_attention(query, key, value, attn_mask.dense, **options)

    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (part.transpose(1, 2).flatten(0, 1).to(dtype) for part in (query, key, value))
    bounds = attn_mask.bounds
    output = varlen_attn(
        query, key, value, bounds, bounds, length, length, scale=options.get("scale"), window_size=(-1, 0)
    )
    assert isinstance(output, Tensor)
    return output.view(rows, length, -1, width).transpose(1, 2)


class _MaskMaker:
    """Takes the place of transformers' `sdpa_mask`, for a micro-batch whose padding needs no mask."""

    def __init__(self, documents: _Documents | None, passes_mask_on: bool) -> None:
        self._documents = documents
        self._passes_mask_on = passes_mask_on

    def __call__(self, **request: Any) -> Any:
        from transformers.masking_utils import causal_mask_function, sdpa_mask

        length = request.get("kv_length")
        window = request.get("local_size")
        is_causal = (
            request.get("allow_is_causal_skip", True)
            and request.get("q_length", length) == length
            and (window is None or length < window)
        )
        if is_causal and self._documents is None:
            return None
        if is_causal and self._passes_mask_on:
            return self._documents
        if self._documents is not None:
            mask_function = request.get("mask_function", causal_mask_function)
            request["mask_function"] = self._documents.within_documents(mask_function)
        request["allow_is_causal_skip"] = False
        request["allow_is_bidirectional_skip"] = False
        return sdpa_mask(**request)
