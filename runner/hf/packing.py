"""Several documents in one row, told apart by `position_ids` that start again from 0."""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.runtime.errors import InputError

Infer = Callable[[Callable[[Any], Any], Any], Any]  # calls a function that runs the model on a batch
_PROBE_LENGTH = 6  # of each half of the row that tests a model
# How much one document may change the next, as a share of what earlier tokens do within a document. Round-off does some
# of that, as when experts get other tokens.
_ROUND_OFF = 0.1


def pack(lengths: Sequence[int], room: int) -> list[list[int]]:
    """Return the documents' indices, in rows of up to `room` tokens.

    The longest document goes first, and each goes into the fullest row that has room for it.
    """
    rows: list[list[int]] = []
    free: list[tuple[int, int]] = []  # the room that is left in each row, and the row's index, sorted
    longest_first = sorted(range(len(lengths)), key=lambda document: -lengths[document])
    for document in longest_first:
        length = lengths[document]
        best_fit = bisect.bisect_left(free, (length, 0))
        if best_fit < len(free):
            room_left, row = free.pop(best_fit)
        else:
            room_left = room
            row = len(rows)
            rows.append([])
        rows[row].append(document)
        bisect.insort(free, (room_left - length, row))
    return rows


def is_packed(batch: Any) -> bool:
    """Return whether a row of a micro-batch has more than one document. Padding does not count as one."""
    if not isinstance(batch, Mapping):
        return False
    positions = batch.get("position_ids")
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return False
    restarts = positions[:, 1:] == 0
    mask = batch.get("attention_mask")
    if mask is not None:
        if mask.ndim != 2:  # such a mask says itself which tokens see which
            return False
        restarts = restarts & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    return bool(restarts.any())


def check_separation(model: Any, infer: Infer, rows: int) -> None:
    """Raise if the model lets a packed document attend to the one before it. Whether it does is up to its code."""
    as_two_documents = torch.arange(_PROBE_LENGTH).repeat(2)
    as_one_document = torch.arange(2 * _PROBE_LENGTH)
    effect_across_documents = _effect_of_first_half(model, infer, rows, as_two_documents)
    effect_within_document = _effect_of_first_half(model, infer, rows, as_one_document)

    # A hybrid's convolutions and state-space layers pass on less than the round-off at first, and more as they learn.
    is_hybrid = any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules())
    tolerance = 0 if is_hybrid else _ROUND_OFF * effect_within_document
    if effect_across_documents > tolerance:
        advice = "Turn packing off"
        if rows > 1 and not is_hybrid:
            advice += ", or try data.micro_batch_size=1 or task.attn_implementation=sdpa"
        raise InputError(
            f"This {model.config.model_type} model lets packed documents see each other, so it would learn something "
            f"else than from the same documents apart. {advice}."
        )


def _effect_of_first_half(model: Any, infer: Infer, rows: int, positions: Tensor) -> float:
    """Return how far the logits of a row's second half move when its first half gets other tokens."""
    vocabulary = model.config.get_text_config().vocab_size
    tokens = vocabulary // 2 + torch.arange(2 * _PROBE_LENGTH)
    other_tokens = tokens.clone()
    other_tokens[:_PROBE_LENGTH] += _PROBE_LENGTH

    logits = []
    for row in (tokens, other_tokens):
        batch = {"input_ids": (row % vocabulary).repeat(rows, 1), "position_ids": positions.repeat(rows, 1)}
        logits.append(infer(functools.partial(_second_half_logits, model), batch))
    return float((logits[0] - logits[1]).norm())


def _second_half_logits(model: Any, batch: dict[str, Tensor]) -> Tensor:
    on_device = {name: tensor.to(model.device) for name, tensor in batch.items()}
    logits: Tensor = model(**on_device, use_cache=False).logits
    return logits[-1, _PROBE_LENGTH:].float()
