"""Numbers that steps keep in attributes for a later hook, such as `self.correct += n`.

What a step does to such a number is taken out at once, and done again later on all processes, in the batches' order.
Which operation that is shows when the step is tried from several starting values.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.data.nested import copied, map_leaves, moved
from runner.distributed.world import World
from runner.runtime.attributes import Place, Slot
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import version_of

Position = tuple[int, int]  # of a micro-batch: the count of batches before its own, and its index in that batch
_Numbers = dict[Any, Any]  # by key or index. A value that is no container has the key None
_Rule = Callable[[Any, Any, Any], Any]  # gives a number's new value from its own, and a step's before and after

_MOST_ITEMS = 4096
_MOST_ELEMENTS = 2**22
_FAR = 1000  # beyond a number's own size, where a trial starts from


class Call(NamedTuple):
    """The arguments of one of the module's steps."""

    split: str
    batch: Any
    batch_number: int
    set_number: int | None


class _Term(NamedTuple):
    """What one step has done to one number."""

    position: Position
    place: Place
    key: Any
    before: Any
    after: Any


class _Outcome(NamedTuple):
    """What a trial of a step gives."""

    numbers: dict[Place, _Numbers]
    loss: Any


def _added(own: Any, before: Any, after: Any) -> Any:
    return own + (after - before)


def _assigned(own: Any, before: Any, after: Any) -> Any:
    return after


def _largest(own: Any, before: Any, after: Any) -> Any:
    return _either(own, after, operator.gt)


def _smallest(own: Any, before: Any, after: Any) -> Any:
    return _either(own, after, operator.lt)


def _either(own: Any, other: Any, is_better: Callable[[Any, Any], Any]) -> Any:
    if not getattr(other, "ndim", 0):
        return other if is_better(other, own) else own
    library: Any = torch if isinstance(other, Tensor) else np
    return library.where(is_better(other, own), other, own)


class Sums:
    """Carries out on every process what all processes' steps add to, assign to or maximise in some attributes.

    Args:
        world: The processes.
        try_step: Calls a step so that it leaves nothing behind, and returns its loss. Collective.
    """

    def __init__(self, world: World, try_step: Callable[[Call], Any]) -> None:
        self._world = world
        self._try_step = try_step
        self._rules: dict[Place, _Rule] = {}
        self._splits: dict[Place, str] = {}  # in whose steps each rule was found
        self._left_alone: set[Place] = set()
        self._terms: dict[str, list[_Term]] = {}  # by split
        self._unjudged: dict[Place, Call] = {}  # each with a call that has changed it
        self._trial_starts: dict[Place, _Numbers] | None = None
        self._trial_ends: dict[Place, _Numbers] = {}

    def has_terms(self, split: str) -> bool:
        """Return whether this process's steps have done something that `collect` is yet to carry out."""
        return bool(self._terms.get(split))

    def adds(self, split: str) -> bool:
        """Return whether steps of a split have been found to add to a number. It is the same on all processes."""
        return any(rule is _added and self._splits[place] == split for place, rule in self._rules.items())

    @contextmanager
    def of_step(self, slots: Mapping[Place, Slot], call: Call, position: Position | None) -> Iterator[None]:
        """Take out what a step does to these attributes. Given a `position`, keep it for `collect`."""
        kept = {
            place: _Kept(slot)
            for place, slot in slots.items()
            if place not in self._left_alone and _numbers_in(slot.holder[slot.key]) is not None
        }
        if position is not None and kept.keys() - self._rules.keys():  # the step may take its batch apart
            call = call._replace(batch=map_leaves(lambda tensor: tensor, call.batch))
        for place, numbers in (self._trial_starts or {}).items():
            _write(slots[place], copied(numbers))
        try:
            yield
            if self._trial_starts is not None:
                self._trial_ends = {place: each.changed() for place, each in kept.items()}
            elif position is not None:
                for place, each in kept.items():
                    self._note(call, position, place, each)
        finally:
            for each in kept.values():
                each.restore()

    def _note(self, call: Call, position: Position, place: Place, kept: "_Kept") -> None:
        terms = self._terms.setdefault(call.split, [])
        for key, after in kept.changed().items():
            terms.append(_Term(position, place, key, kept.before.get(key, 0), after))
            if place not in self._rules:
                self._unjudged.setdefault(place, call)

    def fold(self, split: str) -> None:
        """Make one term of this process's for each number, so that an epoch's take no more room than a step's."""
        folded: dict[Any, _Term] = {}
        for term in self._terms.get(split, []):
            rule = self._rules.get(term.place)
            # An exact run's sums must not round by the number of processes.
            is_foldable = rule is not None and not (self._world.exact and rule is _added)
            name = (term.place, term.key) if is_foldable else len(folded)
            if rule and name in folded:
                earlier = folded[name]
                term = term._replace(before=earlier.before, after=rule(earlier.after, term.before, term.after))
            folded[name] = term
        self._terms[split] = list(folded.values())

    def collect(self, split: str, slots: Mapping[Place, Slot]) -> None:
        """Carry out what all processes' steps of a split have done. Collective."""
        self.judge(slots, is_first_batch=False)
        own = [term._replace(before=_on_host(term.before), after=_on_host(term.after)) for term in self._take(split)]
        terms = itertools.chain.from_iterable(self._world.gather(own))
        for term in sorted(terms, key=lambda term: term.position):
            slot = slots[term.place]
            value = (_numbers_in(slot.holder[slot.key]) or {}).get(term.key, 0)
            before, after = (self._placed(each) for each in (term.before, term.after))
            _write(slot, {term.key: self._rules[term.place](value, before, after)})

    def _take(self, split: str) -> list[_Term]:
        return self._terms.pop(split, [])

    def _placed(self, sent: Any) -> Any:
        if not isinstance(sent, _Sent):
            return sent
        return sent.value if sent.was_on_cpu else sent.value.to(self._world.device)

    # Finding the rule

    def judge(self, slots: Mapping[Place, Slot], is_first_batch: bool) -> None:
        """Find the rule of each attribute that a step has newly changed, or raise. Collective."""
        own = {place: call._replace(batch=moved(copied(call.batch), "cpu")) for place, call in self._unjudged.items()}
        self._unjudged = {}
        calls: dict[Place, Call] = {}
        for of_rank in self._world.gather(own):
            calls = of_rank | calls
        for place, call in sorted(calls.items(), key=lambda item: item[0]):
            rule, is_read_by_loss = self._try(place, call)
            rule, is_read_by_loss = self._world.broadcast((rule, is_read_by_loss))
            if is_read_by_loss and is_first_batch and call.split == "train":
                self._leave_alone(place, slots[place])
            elif rule is None or (is_read_by_loss and call.split == "train"):
                raise InputError(
                    f"Steps change {'.'.join(part for part in place if part)}, which a later hook reads. That is no "
                    "sum, maximum, minimum or last value, so it cannot be put together from the micro-batches. Use a "
                    "torchmetric, or append to a list."
                )
            else:
                self._rules[place] = rule
                self._splits[place] = call.split

    def _leave_alone(self, place: Place, slot: Slot) -> None:
        """Stop watching what is state of the model, and no result. `ForwardEffects` checks that."""
        self._left_alone.add(place)
        terms = self._take("train")
        self._terms["train"] = [term for term in terms if term.place != place]
        own = {term.key: _on_host(term.after) for term in terms if term.place == place}
        _write(slot, {key: self._placed(value) for key, value in self._world.broadcast(own).items()})

    def _try(self, place: Place, call: Call) -> tuple[_Rule | None, bool]:
        """Return an attribute's rule, if it has one, and whether the step's loss depends on that attribute."""
        first = self._outcome(call, {})
        after = first.numbers.get(place, {})
        starts = [after, *({key: each + sign * (abs(each) + _FAR) for key, each in after.items()} for sign in (1, -1))]
        others = [self._outcome(call, {place: start}) for start in starts]
        is_read_by_loss = any(not _is_close(each.loss, first.loss) for each in others)
        for other_place, numbers in first.numbers.items():  # as a running mean follows its count
            if other_place != place and not all(_are_close(each.numbers.get(other_place), numbers) for each in others):
                return None, is_read_by_loss

        again, from_above, from_below = (
            start | each.numbers.get(place, {}) for start, each in zip(starts, others, strict=True)
        )
        _, above, below = starts
        if all(np.shape(again[key]) == np.shape(each) for key, each in after.items()):
            step = {key: again[key] - after[key] for key in after}
            ends = ((above, from_above), (below, from_below))
            if all(_are_close({key: start[key] + step[key] for key in after}, end) for start, end in ends):
                return _added, is_read_by_loss
        results = {_assigned: (after, after), _largest: (above, after), _smallest: (after, below)}
        for rule, (expected_from_above, expected_from_below) in results.items():
            if _are_close(from_above, expected_from_above) and _are_close(from_below, expected_from_below):
                return rule, is_read_by_loss
        return None, is_read_by_loss

    def _outcome(self, call: Call, starts: dict[Place, _Numbers]) -> _Outcome:
        self._trial_starts = starts
        self._trial_ends = {}
        try:
            loss = self._try_step(call._replace(batch=moved(copied(call.batch), self._world.device)))
        finally:
            self._trial_starts = None
        return _Outcome(self._trial_ends, loss)


class _Kept:
    """An attribute's numbers before a step."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._value = slot.holder[slot.key]
        self._objects = _numbers_in(self._value) or {}
        self._versions = {key: version_of(each) for key, each in self._objects.items() if isinstance(each, Tensor)}
        self.before = {key: _copy(each) for key, each in self._objects.items()}

    def changed(self) -> _Numbers:
        """Return copies of the numbers that are new or have changed. It does not wait for the device."""
        now = _numbers_in(self._slot.holder.get(self._slot.key)) or {}
        return {key: _copy(each) for key, each in now.items() if self._has_changed(key, each)}

    def _has_changed(self, key: Any, number: Any) -> bool:
        if number is not self._objects.get(key):
            return True
        if isinstance(number, Tensor):
            return version_of(number) != self._versions[key]
        return isinstance(number, np.ndarray) and not np.array_equal(number, self.before[key])

    def restore(self) -> None:
        """Undo all changes."""
        self._slot.holder[self._slot.key] = self._value
        if isinstance(self._value, dict):
            for key in self._value.keys() - self._objects.keys():
                if _is_number(self._value[key]):
                    del self._value[key]
        for key, number in self._objects.items():
            if isinstance(number, Tensor) and self._has_changed(key, number):
                number.data = self.before[key].clone()
            elif isinstance(number, np.ndarray) and self._has_changed(key, number):
                number[...] = self.before[key]
            if key is not None:
                self._value[key] = number


def _is_number(value: Any) -> bool:
    if type(value) is Tensor:
        return value.layout == torch.strided and value.dtype != torch.bool and value.numel() <= _MOST_ELEMENTS
    if isinstance(value, np.ndarray | np.number):
        return value.dtype.kind in "iuf" and value.size <= _MOST_ELEMENTS
    return type(value) in (int, float)


def _numbers_in(value: Any) -> _Numbers | None:
    """Return a number, or those that a dict or a list holds. For any other value, return None."""
    if _is_number(value):
        return {None: value}
    if isinstance(value, dict) and len(value) <= _MOST_ITEMS:
        return {key: item for key, item in value.items() if _is_number(item)}
    if type(value) is list and 0 < len(value) <= _MOST_ITEMS and all(map(_is_number, value)):
        return dict(enumerate(value))
    return None


def _write(slot: Slot, numbers: _Numbers) -> None:
    for key, number in numbers.items():
        if key is None:
            slot.holder[slot.key] = number
        else:
            slot.holder[slot.key][key] = number


def _copy(number: Any) -> Any:
    if isinstance(number, Tensor):
        return number.detach().clone()
    return number.copy() if isinstance(number, np.ndarray) else number


class _Sent(NamedTuple):
    """A tensor on its way to the other processes."""

    value: Tensor
    was_on_cpu: bool


def _on_host(number: Any) -> Any:
    return _Sent(number.cpu(), number.is_cpu) if isinstance(number, Tensor) else number


def _is_close(one: Any, other: Any) -> bool:
    first, second = (torch.as_tensor(each).detach().cpu().double() for each in (one, other))
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-5, equal_nan=True)


def _are_close(one: _Numbers | None, other: _Numbers) -> bool:
    return one is not None and one.keys() == other.keys() and all(_is_close(one[key], other[key]) for key in one)
