"""Several documents in one row, told apart by `position_ids` that start again from 0."""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.runtime.errors import InputError

_PROBE_LENGTH = 6
_ROUND_OFF = 0.1  # as from experts that get other tokens. A share of what the earlier tokens do within a document


def pack(lengths: Sequence[int], room: int) -> list[list[int]]:
    """The documents' numbers, in rows. The longest goes first, each into the fullest row that has room for it."""
    rows: list[list[int]] = []
    free: list[tuple[int, int]] = []  # each row's room and number, in order
    for number in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        if (place := bisect.bisect_left(free, (lengths[number], 0))) == len(free):
            free.append((room, len(rows)))
            rows.append([])
        left, row = free.pop(place)
        rows[row].append(number)
        bisect.insort(free, (left - lengths[number], row))
    return rows


def is_packed(batch: Any) -> bool:
    """Whether a row of a micro-batch has more than one document. Padding is none."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return False
    restarts, mask = positions[:, 1:] == 0, batch.get("attention_mask")
    if mask is not None:
        restarts = restarts & (mask[:, 1:] != 0) & (mask[:, :-1] != 0) if mask.ndim == 2 else restarts & False
    return bool(restarts.any())


def check_separation(model: Any, infer: Callable[[Callable[[Any], Any], Any], Any], rows: int) -> None:
    """Raise if the model lets a packed document attend to the one before it. Whether it does is up to its code."""
    last = functools.partial(_last_logits, model)
    packed, whole = torch.arange(_PROBE_LENGTH).repeat(2), torch.arange(2 * _PROBE_LENGTH)
    words = model.config.get_text_config().vocab_size
    changes = []
    for positions in (packed, whole):
        results = []
        for shift in (0, _PROBE_LENGTH):
            tokens = (words // 2 + whole + shift * (whole < _PROBE_LENGTH)) % words
            batch = {"input_ids": tokens.repeat(rows, 1), "position_ids": positions.repeat(rows, 1)}
            results.append(infer(last, batch))
        changes.append(float((results[0] - results[1]).norm()))
    # A hybrid's convolutions and state-space layers pass on less than that at first, and more as they learn.
    is_hybrid = any(isinstance(each, nn.Conv1d) for each in model.get_decoder().modules())
    if changes[0] > (0 if is_hybrid else _ROUND_OFF * changes[1]):
        mend = ", or try data.micro_batch_size=1 or task.attn_implementation=sdpa" * (rows > 1 and not is_hybrid)
        raise InputError(
            f"This {model.config.model_type} model lets packed documents see each other, so it would learn something "
            f"else than from the same documents apart. Turn packing off{mend}."
        )


def _last_logits(model: Any, batch: dict[str, Tensor]) -> Tensor:
    on_device = {name: each.to(model.device) for name, each in batch.items()}
    return model(**on_device, use_cache=False).logits[-1, _PROBE_LENGTH:].float()  # type: ignore[no-any-return]
