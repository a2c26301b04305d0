"""Taking a run back to one of its checkpoints while it runs, and the steps that it passes over from then on."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from runner.checkpoint.attempts import Attempts
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.lineage import Launch
from runner.checkpoint.store import CheckpointStore
from runner.config.values import joined_steps, step_range
from runner.distributed.checksums import with_shared_checksums
from runner.runtime import console
from runner.runtime.errors import BuildAgain, RunError
from runner.trainer.checkpointer import Checkpointer
from runner.trainer.marks import Marks
from runner.trainer.step import TrainStep
from runner.trainer.sync import Request


class GoBack(Exception):
    """The run is to go back. It is raised on all processes, at the same place.

    Args:
        reason: The sentences that say why.
        step: The last step that may be kept.
        passing_over: The steps that are to make no update when the run comes to them again.
        and_fail: Whether the launch ends once it has gone back.
    """

    def __init__(self, reason: str, step: int, passing_over: range = range(0), and_fail: bool = False) -> None:
        super().__init__(reason)
        self.step = step
        self.passing_over = passing_over
        self.and_fail = and_fail


class GoingBack:
    """Answers `GoBack`. The later checkpoints and their curve are set aside, as by `lockstep rewind`.

    Attributes:
        rolled_back: The steps that each rollback has passed over, in the form of `train.skip_steps`.
        listeners: Functions that are called with the step at which the run stands again.
    """

    def __init__(
        self, checkpointer: Checkpointer, marks: Marks, train_step: TrainStep, can_be_built_again: bool
    ) -> None:
        self.rolled_back: list[int | str] = []
        self.listeners: list[Callable[[int], None]] = []
        self._checkpointer = checkpointer
        self._marks = marks
        self._train_step = train_step
        self._can_be_built_again = can_be_built_again
        self._state = checkpointer.state
        self._world = checkpointer.state.world
        self._folder = checkpointer.folder

    def go(self, request: GoBack) -> None:
        """Load the newest checkpoint that the request allows. Raise if the launch cannot go on from it. Collective."""
        checkpointer = self._checkpointer
        self._marks.clear()
        checkpointer.wait()
        store = CheckpointStore(self._folder)
        path = with_shared_checksums(self._world, lambda verify: store.whole_near(request.step, verify))
        checkpoint = Checkpoint(path, self._world.device)
        step = checkpoint["state/progress"]["step"]
        passed_over = range(max(request.passing_over.start, step + 1), request.passing_over.stop)
        if passed_over:
            self._pass_over([f"{passed_over[0]}-{passed_over[-1]}"])
        self._world.on_main(lambda: self._rewind_folder(step, passed_over))

        place = f"its checkpoint of step {step}" if step else "its start"
        if request.and_fail:
            raise RunError(f"{request} The same command goes on from {place}.")
        passing = f", and passes over steps {passed_over[0]} to {passed_over[-1]}" if passed_over else ""
        console.warn(f"{request} The run goes back to {place}{passing}.")
        if not self._can_load_in_place(checkpoint):
            if self._can_be_built_again:
                raise BuildAgain(str(request))
            raise RunError(
                f"The run has gone back to {place}, but the objects that were handed to fit cannot: its data is a "
                "stream, a handler has changed that data, or a parameter has been unfrozen. Run the same program again."
            )

        checkpointer.load(checkpoint)
        checkpointer.sync.cancel(Request.FINISH)
        launches = [launch for launch in checkpointer.about["launches"] if launch["step"] <= step]
        checkpointer.about["launches"][:] = [*launches, asdict(Launch(self._world.broadcast(time.time()), step))]
        for listener in self.listeners:
            listener(step)
        checkpointer.check_best_is_kept()

    def take_noted(self) -> None:
        """Pass over the steps that an earlier launch has chosen to, if it went back and then ended. Collective."""
        noted = self._world.on_main(lambda: self._folder.read_identity().get("rolled_back", []))
        self._pass_over([steps for steps in noted if step_range(steps).start > self._state.progress.step])

    def _can_load_in_place(self, checkpoint: Checkpoint) -> bool:
        """Return whether loading would undo all that has happened since. Collective."""
        state = self._state
        has_same_trained = state.engine.state_dict()["joined"] == checkpoint["state/strategy"]["joined"]
        return all(self._world.gather(has_same_trained and state.loader.can_go_back_to(checkpoint["state/data"])))

    def _rewind_folder(self, step: int, passed_over: range) -> None:
        if passed_over:
            self._folder.update_identity(rolled_back=self.rolled_back)
            self._folder.record("rollback", step=passed_over[0], last=passed_over[-1], checkpoint=step)
        Attempts(self._folder).keep_curve()
        Attempts(self._folder).go_back_to(step)
        self._folder.remove_media_after(step)

    def _pass_over(self, entries: list[int | str]) -> None:
        for entry in entries:
            (spelled,) = joined_steps([entry])
            if spelled not in self.rolled_back:
                self.rolled_back.append(spelled)
                self._train_step.skip_steps.append(step_range(spelled))

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.rolled_back}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass_over(state["steps"])
