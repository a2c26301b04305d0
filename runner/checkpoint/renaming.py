"""Matching weights that were saved from another wrapper with the names that a task has for them.

The same model may have been saved as `model.encoder.*` and be `net.encoder.*` in the task. So one prefix of the saved
names is replaced by one of the task's: the pair with which the most names match.
"""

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

SKIP_ADVICE = "Use the task that these weights were trained with, or leave those out with patterns in train.init_skip."
_MOST_PREFIX_PARTS = 4
_MOST_LISTED = 8  # names in a message
_NUMBER_PART = re.compile(r"(?<![^.])\d+(?![^.])")
# What peft puts into the names of the modules that it wraps. Its own files have no name of an adapter.
_PEFT_PART = re.compile(
    r"(?<![^.])(base_model\.model|base_layer|original_module|modules_to_save\.default)\.|(?<=_[AB])\.default"
)


class Renamed(NamedTuple):
    """The weights to load."""

    weights: Mapping[str, Any]  # under the task's names
    skipped: set[str]  # the task's names that are left out on purpose
    notes: list[str]  # of what was done, for the user


class _Prefixes(NamedTuple):
    """A prefix of the saved names, and the prefix of the task's names that takes its place."""

    saved: str
    task: str


_NO_PREFIXES = _Prefixes("", "")


def renamed(saved: Mapping[str, Any], names: Sequence[str], skip: Sequence[str], source: Path) -> Renamed:
    """Return the saved weights under a task's names.

    Args:
        saved: The weights, by the names that they were saved with.
        names: The task's names.
        skip: Patterns of names. What one matches, on either side, is left out on both.
        source: Where the weights are from, for messages.
    """
    for pattern in skip:
        if not any(matches(name, pattern) for name in (*saved, *names)):
            raise InputError(f"train.init_skip: {pattern} matches no weight. {suggest(pattern, [*names, *saved])}")
    skipped_saved = _matching(saved, skip)
    skipped = _matching(names, skip)
    prefixes = _best_prefixes(saved, names, skipped_saved, skipped, source)
    saved_names = _pair_names(saved, names, prefixes)
    skipped.update(name for name, saved_name in saved_names.items() if saved_name in skipped_saved)
    used = {name: saved_name for name, saved_name in saved_names.items() if name not in skipped}

    unknown = saved.keys() - saved_names.values() - skipped_saved
    if unknown:
        raise InputError(f"{source} has {listed(sorted(unknown))}, which the task has not. {SKIP_ADVICE}")

    notes = [f"Starting from {len(used)} tensors of {source}."]
    if prefixes.saved != prefixes.task:
        notes.append(f"Its {prefixes.saved}* is the task's {prefixes.task}*.")
    if skipped:
        notes.append(f"These stay as the task built them: {listed([name for name in names if name in skipped])}.")
    unused = saved.keys() - used.values()
    if unused:
        notes.append(f"These are not used: {listed(sorted(unused))}.")
    return Renamed(LazyEntries(used, lambda name: saved[used[name]]), skipped, notes)


def listed(names: Sequence[str]) -> str:
    """Return some of the names for a message. Those that differ only in their numbers stand once, with a `*`."""
    by_pattern: dict[str, list[str]] = defaultdict(list)
    for name in names:
        by_pattern[_NUMBER_PART.sub("*", name)].append(name)
    shown = [pattern if len(group) > 1 else group[0] for pattern, group in by_pattern.items()]
    text = ", ".join(shown[:_MOST_LISTED])
    if len(shown) > _MOST_LISTED:
        text += f" and {len(shown) - _MOST_LISTED} more"
    return text


def _matching(names: Iterable[str], patterns: Sequence[str]) -> set[str]:
    return {name for name in names if any(matches(name, pattern) for pattern in patterns)}


def _bare(name: str) -> str:
    """Return a name without what torch's wrappers and peft have put into it."""
    return _PEFT_PART.sub("", plain_name(name))


def _pair_names(saved: Mapping[str, Any], names: Sequence[str], prefixes: _Prefixes) -> dict[str, str]:
    """Return the saved name for each of the task's names that has one."""
    by_new_name = {}
    for saved_name in saved:
        bare = _bare(saved_name)
        if bare.startswith(prefixes.saved):
            by_new_name[prefixes.task + bare.removeprefix(prefixes.saved)] = saved_name
    pairs = {}
    for name in names:
        if prefixes.saved == prefixes.task and name in saved:
            pairs[name] = name
        elif _bare(name) in by_new_name:
            pairs[name] = by_new_name[_bare(name)]
    return pairs


def _best_prefixes(
    saved_names: Iterable[str], task_names: Iterable[str], skipped_saved: Set[str], skipped_task: Set[str], source: Path
) -> _Prefixes:
    """Return the pair of prefixes with which the most names match. Names that are skipped only break a tie."""
    saved_endings = _endings_by_prefix(saved_names)
    task_endings = _endings_by_prefix(task_names)
    bare_skipped_saved = {_bare(name) for name in skipped_saved}
    bare_skipped_task = {_bare(name) for name in skipped_task}

    shared_endings = {}
    scores = {}
    for saved_prefix, task_prefix in itertools.product(saved_endings, task_endings):
        endings = saved_endings[saved_prefix] & task_endings[task_prefix]
        wanted = 0
        for ending in endings:
            if saved_prefix + ending not in bare_skipped_saved and task_prefix + ending not in bare_skipped_task:
                wanted += 1
        prefixes = _Prefixes(saved_prefix, task_prefix)
        shared_endings[prefixes] = endings
        scores[prefixes] = (wanted, len(endings))

    best_score = max(scores.values(), default=(0, 0))
    if best_score[0] == 0 or scores[_NO_PREFIXES] == best_score:
        return _NO_PREFIXES
    best = [prefixes for prefixes, score in scores.items() if score == best_score]
    best.sort(key=lambda prefixes: len(prefixes.saved) + len(prefixes.task))

    # Longer prefixes may pair the very same names, and are then no other way to match.
    ways: dict[frozenset[tuple[str, str]], _Prefixes] = {}
    for prefixes in best:
        pairs = frozenset((prefixes.saved + ending, prefixes.task + ending) for ending in shared_endings[prefixes])
        ways.setdefault(pairs, prefixes)
    if len(ways) > 1:
        choices = " or ".join(f"its {way.saved}* as the task's {way.task}*" for way in sorted(ways.values())[:3])
        raise InputError(f"{source} fits the task in several ways: {choices}. Put the others in train.init_skip.")
    return best[0]


def _endings_by_prefix(names: Iterable[str]) -> dict[str, set[str]]:
    """Return each prefix that a bare name has, the empty one too, with what follows it in those names."""
    endings: dict[str, set[str]] = defaultdict(set)
    for name in names:
        parts = _bare(name).split(".")
        for count in range(min(_MOST_PREFIX_PARTS + 1, len(parts))):
            prefix = "".join(f"{part}." for part in parts[:count])
            endings[prefix].add(".".join(parts[count:]))
    return endings
