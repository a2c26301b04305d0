"""Weights that were saved from another wrapper, under the names that a task has for them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

from runner.checkpoint.tensor_files import LazyEntries
from runner.config.values import matches
from runner.runtime.errors import InputError, suggest
from runner.runtime.torch_internals import plain_name

_MOST_PARTS = 4  # of a prefix
_MOST_LISTED = 8
SKIP_ADVICE = "Use the task that these weights were trained with, or leave those out with patterns in train.init_skip."
# What peft puts into the names of the modules that it wraps. Its own files have no name of an adapter.
_PEFT = re.compile(
    r"(?<![^.])(base_model\.model|base_layer|original_module|modules_to_save\.default)\.|(?<=_[AB])\.default"
)


class Renamed(NamedTuple):
    """The weights to load."""

    weights: Mapping[str, Any]  # under the task's names
    skipped: set[str]  # of the task's names
    notes: list[str]  # of what was done, for the user


def renamed(saved: Mapping[str, Any], names: Sequence[str], skip: Sequence[str], source: Path) -> Renamed:
    """Match `saved` with a task's `names`. What `skip` matches, on either side, is left out on both."""
    for pattern in skip:
        if not any(matches(name, pattern) for name in (*saved, *names)):
            raise InputError(f"train.init_skip: {pattern} matches no weight. {suggest(pattern, [*names, *saved])}")
    skipped_saved, skipped = ({n for n in side if any(matches(n, each) for each in skip)} for side in (saved, names))
    theirs = {_bare(name): name for name in saved}
    dropped, added = _prefixes(theirs, map(_bare, names), {*map(_bare, skipped_saved)}, {*map(_bare, skipped)}, source)
    by_new_name = {added + key.removeprefix(dropped): name for key, name in theirs.items() if key.startswith(dropped)}
    pairs = {name: name if name in saved and dropped == added else by_new_name.get(_bare(name)) for name in names}
    skipped |= {name for name, other in pairs.items() if other in skipped_saved}
    used = {name: other for name, other in pairs.items() if other and name not in skipped}
    unused = sorted(saved.keys() - used.values())
    known = {*pairs.values(), *skipped_saved}
    if extra := [name for name in unused if name not in known]:
        raise InputError(f"{source} has {listed(extra)}, which the task has not. {SKIP_ADVICE}")
    notes = [f"Starting from {len(used)} tensors of {source}."]
    if dropped != added:
        notes.append(f"Its {dropped}* is the task's {added}*.")
    if left := [name for name in names if name in skipped]:
        notes.append(f"These stay as the task built them: {listed(left)}.")
    if unused:
        notes.append(f"These are not used: {listed(unused)}.")
    return Renamed(LazyEntries(used, lambda name: saved[used[name]]), skipped, notes)


def listed(names: Sequence[str]) -> str:
    """Names that differ only in their numbers stand once."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for name in names:
        kinds[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    shown = [kind if len(own) > 1 else own[0] for kind, own in kinds.items()]
    return ", ".join(shown[:_MOST_LISTED]) + f" and {len(shown) - _MOST_LISTED} more" * (len(shown) > _MOST_LISTED)


def _bare(name: str) -> str:
    return _PEFT.sub("", plain_name(name))


def _prefixes(
    theirs: Iterable[str], ours: Iterable[str], their_skipped: Set[str], our_skipped: Set[str], source: Path
) -> tuple[str, str]:
    """The prefix of their names, and that of ours to put in its place, with which the most names meet."""
    their_parts, our_parts = _by_prefix(theirs), _by_prefix(ours)
    met = {(a, b): their_parts[a] & our_parts[b] for a, b in itertools.product(their_parts, our_parts)}
    scores = {  # those that are skipped only break a tie
        (a, b): (sum(a + rest not in their_skipped and b + rest not in our_skipped for rest in rests), len(rests))
        for (a, b), rests in met.items()
    }
    most = max(scores.values(), default=(0, 0))
    if not most[0] or scores["", ""] == most:
        return "", ""
    best = sorted((pair for pair, score in scores.items() if score == most), key=lambda pair: len("".join(pair)))
    ways = {frozenset((a + rest, b + rest) for rest in met[a, b]): (a, b) for a, b in reversed(best)}
    if len(ways) > 1:
        told = " or ".join(f"its {a}* as the task's {b}*" for a, b in sorted(ways.values())[:3])
        raise InputError(f"{source} fits the task in several ways: {told}. Put the others in train.init_skip.")
    return best[0]


def _by_prefix(names: Iterable[str]) -> dict[str, set[str]]:
    rests: dict[str, set[str]] = defaultdict(set)
    for name in names:
        parts = name.split(".")
        for count in range(min(_MOST_PARTS + 1, len(parts))):
            rests["".join(f"{part}." for part in parts[:count])].add(".".join(parts[count:]))
    return rests
