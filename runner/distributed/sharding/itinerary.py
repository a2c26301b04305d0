"""Keeps the processes' collectives in one order, although each process may take its own way through the task."""

from collections.abc import Callable, Hashable
from typing import Any

from runner.distributed.world import World


class Itinerary:
    """In each pass, every process makes the collectives that the last pass of that kind needed, in their order.

    It stands in at those that it has no use for. At their end the processes meet on the host, where one may ask for
    more. So a pass that is like the last costs that one meeting, and no process waits in a collective alone.

    Args:
        world: The processes.
        stand_in: Takes part in the collective with this key, for the sake of the others.
        on_difference: Called on all processes when they turn out to have needed different collectives.
    """

    def __init__(
        self, world: World, stand_in: Callable[[Any], None], on_difference: Callable[[], None] = lambda: None
    ) -> None:
        self._world, self._stand_in, self._on_difference = world, stand_in, on_difference
        self.plans: dict[str, list[Any]] = {}  # for each kind of pass
        self._plan: list[Any] | None = None  # of the pass that is under way
        self._position = 0
        self._unneeded: set[int] = set()  # the positions at which this process stood in

    def begin(self, kind: str) -> None:
        if self._world.size > 1:
            self._plan, self._position, self._unneeded = self.plans.setdefault(kind, []), 0, set()

    def wait_for(self, key: Hashable) -> None:
        """Return when it is the turn of the collective `key`, which the caller must then make."""
        if self._plan is not None:
            self._advance(key, False)

    def end(self, flag: bool = False) -> bool:
        """Stand in until all processes are at their end. Returns whether any of them gave `flag`. Collective."""
        return flag if self._plan is None else self._advance(None, flag)

    def _advance(self, key: Hashable, flag: bool) -> bool:
        plan, self._plan = self._plan, None  # a stand-in's collective does not wait for a turn
        assert plan is not None
        while True:
            if self._position == len(plan):
                changed, flags = self._world.sum([key is not None or bool(self._unneeded), flag])
                if not (changed and self._revise(plan, key)):
                    return bool(flags)
            self._position += 1
            if (due := plan[self._position - 1]) == key:
                self._plan = plan
                return flag
            self._unneeded.add(self._position - 1)
            self._stand_in(due)

    def _revise(self, plan: list[Any], key: Hashable) -> bool:
        """Add a collective that a process waits for, and return True. If none waits, drop those that none needed."""
        answers = self._world.gather((key, self._unneeded))
        if any(answer != answers[0] for answer in answers):
            self._on_difference()
        if waiting := [answer for answer in answers if answer[0] is not None]:
            plan.append(max(waiting, key=lambda answer: len(answer[1]))[0])  # who is behind, so that ways join again
            return True
        unneeded = set.intersection(*(positions for _, positions in answers))
        plan[:] = [each for position, each in enumerate(plan) if position not in unneeded]
        return False
