"""Keeps the processes' collectives in one order, although each process may take its own way through the task."""

from collections.abc import Callable, Hashable
from typing import Any

from runner.distributed.world import World


class Itinerary:
    """Has every process make, in each pass, the collectives that the last pass of that kind needed, in their order.

    That list is the plan. A process stands in at the collectives that it has no use for. At the plan's end the
    processes meet on the host, where one may ask for more. So a pass that is like the last costs that one meeting, and
    no process waits in a collective alone.

    Args:
        world: The processes.
        stand_in: Takes part in the collective with this key, for the sake of the others.
        on_difference: Called on all processes when they turn out to have needed different collectives.
    """

    def __init__(
        self, world: World, stand_in: Callable[[Any], None], on_difference: Callable[[], None] = lambda: None
    ) -> None:
        self.plans: dict[str, list[Any]] = {}  # for each kind of pass, the keys of its collectives
        self._world = world
        self._stand_in = stand_in
        self._on_difference = on_difference
        self._plan: list[Any] | None = None  # of the pass that is under way
        self._position = 0  # of the next collective in that plan
        self._unneeded: set[int] = set()  # the positions at which this process stood in

    def begin(self, kind: str) -> None:
        """Begin a pass, which is likely to go as the last of its `kind` did."""
        if self._world.size > 1:
            self._plan = self.plans.setdefault(kind, [])
            self._position = 0
            self._unneeded = set()

    def wait_for(self, key: Hashable) -> None:
        """Return when it is the turn of the collective `key`, which the caller must then make."""
        if self._plan is not None:
            self._advance(key, flag=False)

    def end(self, flag: bool = False) -> bool:
        """Stand in until all processes are at their end, and return whether any of them gave `flag`. Collective."""
        if self._plan is None:
            return flag
        return self._advance(None, flag)

    def _advance(self, key: Hashable, flag: bool) -> bool:
        """Stand in until the collective `key` is due. If that is None, go on to the end, and return `end`'s result."""
        plan = self._plan
        assert plan is not None
        self._plan = None  # a stand-in's collective does not wait for a turn
        while True:
            if self._position == len(plan):
                differs_from_plan = key is not None or bool(self._unneeded)
                any_differs, any_flag = self._world.sum([differs_from_plan, flag])
                if any_differs:
                    self._revise(plan, key)
                if self._position >= len(plan):  # nothing was added, so all processes are at their end
                    return bool(any_flag)

            position = self._position
            self._position += 1
            if plan[position] == key:
                self._plan = plan
                return flag
            self._unneeded.add(position)
            self._stand_in(plan[position])

    def _revise(self, plan: list[Any], key: Hashable) -> None:
        """Add to the plan a collective that some process waits for. Collective.

        If no process waits, the pass is over, and the collectives that none of them needed are dropped from the plan.
        """
        answers = self._world.gather((key, self._unneeded))
        if any(answer != answers[0] for answer in answers):
            self._on_difference()

        awaited_keys = []
        times_stood_in = []
        for awaited, unneeded in answers:
            if awaited is not None:
                awaited_keys.append(awaited)
                times_stood_in.append(len(unneeded))
        if awaited_keys:
            # The process that is furthest behind goes first, so that the processes' ways join again.
            furthest_behind = times_stood_in.index(max(times_stood_in))
            plan.append(awaited_keys[furthest_behind])
        else:
            needed_by_none = set.intersection(*(unneeded for _, unneeded in answers))
            plan[:] = [planned for position, planned in enumerate(plan) if position not in needed_by_none]
