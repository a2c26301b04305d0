"""Events, the handlers that listen to them, and callbacks, which are handlers with state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from runner.runtime.errors import InputError, suggest


class Event(StrEnum):
    """What a handler can listen to. A launch fires the two of the run, however often the run is resumed.

    `on_log` comes for each logged line, and `on_exception` takes the place of `after_run` when a launch fails.
    """

    BEFORE_RUN = "before_run"
    AFTER_RUN = "after_run"
    BEFORE_EPOCH = "before_epoch"
    AFTER_EPOCH = "after_epoch"
    BEFORE_STEP = "before_step"
    AFTER_STEP = "after_step"
    BEFORE_EVAL = "before_eval"
    AFTER_EVAL = "after_eval"
    BEFORE_SAVE = "before_save"
    AFTER_SAVE = "after_save"
    ON_LOG = "on_log"
    ON_EXCEPTION = "on_exception"


class Callback:
    """Listens to a run. Define a method for each `Event` of interest, named as the event is, that takes the `Run`.

    With `state_dict` and `load_state_dict` methods, rank zero's state is kept in checkpoints.
    """

    main_only = False
    """Whether only rank zero calls it."""
    events: tuple[str, ...] = ()
    """The names of the custom events that it fires."""


@dataclass(eq=False)
class Handler:
    """A function that listens to one event. The filters look at that event's own count, from 1."""

    event: str
    function: Callable[[Any], object]
    every: int | None = None
    once: int | None = None
    when: Callable[[Any, int], bool] | None = None
    removed: bool = False
    is_builtin: bool = False  # Lockstep's own handlers draw no random numbers, and leave the batch alone

    def __post_init__(self) -> None:
        for name, count in (("every", self.every), ("once", self.once)):
            if count is not None and (not isinstance(count, int) or count < 1):
                raise InputError(f"A handler of {self.event} has {name}={count!r}. Give a whole number from 1 up.")

    def remove(self) -> None:
        """Stop listening."""
        self.removed = True

    def wants(self, run: Any, count: int) -> bool:
        return (
            not self.removed
            and (self.every is None or count % self.every == 0)
            and (self.once is None or count == self.once)
            and (self.when is None or self.when(run, count))
        )


class Events:
    """Counts each event, and calls its handlers in the order in which they were added.

    Args:
        seed: Seeds the random numbers for an event's handlers.
        around_handler: Is entered for each of the user's handlers.
    """

    def __init__(self, seed: Callable[[Event], None], around_handler: AbstractContextManager[Any]) -> None:
        self.run: Any = None  # what the handlers are called with. It is a view of the trainer, so it is set later
        self._seed = seed
        self._around_handler = around_handler
        self._handlers: dict[str, tuple[Handler, ...]] = {event.value: () for event in Event}
        self._counts: dict[str, int] = {}
        self._suspensions = 0

    def register(self, *names: str) -> None:
        for name in names:
            self._handlers.setdefault(name, ())

    def add(self, handler: Handler) -> Handler:
        kept = (other for other in self._listening_to(handler.event) if not other.removed)
        self._handlers[handler.event] = (*kept, handler)
        return handler

    def attach(self, callback: Callback, is_builtin: bool) -> None:
        listens = False
        for name in dir(type(callback)):
            if name in self._handlers:
                self.add(Handler(name, getattr(callback, name), is_builtin=is_builtin))
                listens = True
            elif name.startswith(("before_", "after_", "on_")) and callable(getattr(callback, name)):
                raise InputError(f"{type(callback).__name__}.{name} is not an event. {suggest(name, self._handlers)}")
        if not listens and not callback.events and not hasattr(callback, "state_dict"):
            raise InputError(
                f"The callback {type(callback).__name__} listens to nothing. "
                f"Give it a method named after an event: {', '.join(self._handlers)}."
            )

    def has_users_handlers(self, *events: Event) -> bool:
        """Return whether the task, a callback or a handler of the user's listens to any of these on this process."""
        for event in events:
            for handler in self._handlers[event]:
                if not handler.is_builtin and not handler.removed:
                    return True
        return False

    def has_custom_events(self) -> bool:
        """Return whether the user has declared events, which may be fired in the middle of a forward call."""
        return len(self._handlers) > len(Event)

    def fire(self, event: str) -> None:
        handlers = self._listening_to(event)
        count = self._counts.get(event, 0) + 1
        self._counts[event] = count
        if self._suspensions:
            return
        is_custom = not isinstance(event, Event)  # such an event may come in the middle of a forward call
        is_seeded = False
        for handler in handlers:
            if not handler.wants(self.run, count):
                continue
            if handler.is_builtin or is_custom:
                handler.function(self.run)
                continue
            if not is_seeded:
                self._seed(Event(event))
                is_seeded = True
            with self._around_handler:
                handler.function(self.run)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Take back the count of the events that a `with` block fired, if it raises."""
        counts = dict(self._counts)
        try:
            yield
        except Exception:
            self._counts = counts
            raise

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self._suspensions += 1
        try:
            yield
        finally:
            self._suspensions -= 1

    def state_dict(self) -> dict[str, int]:
        # It is saved before after_save fires, and is only ever loaded from a save that did end.
        counts = {**self._counts, Event.AFTER_SAVE: self._counts.get(Event.AFTER_SAVE, 0) + 1}
        return {str(event): count for event, count in counts.items()}

    def defer_state(self, copier: object) -> Callable[[], dict[str, int]]:
        counts = self._counts.copy()  # a save after a fault fires no event
        return lambda: {str(event): count for event, count in counts.items()}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._counts = dict(state)

    def _listening_to(self, event: str) -> tuple[Handler, ...]:
        try:
            return self._handlers[event]
        except KeyError:
            raise InputError(f"Unknown event {event}. {suggest(str(event), self._handlers)}") from None
