"""A run's state can be loaded between any two steps, in the same process."""

from contextlib import ExitStack

import pytest

import runner
from runner.checkpoint.format import Checkpoint
from runner.runtime.clock import Clock
from runner.setup.build import build_run
from runner.setup.check import load_checked
from runner.setup.folder import LockedRunFolder
from runner.setup.listeners import attach_only_users
from runner.setup.objects import GivenObjects
from runner.setup.session import enter_session
from tests.support import exact


class Switching(runner.Callback):
    """After the checkpoint of step 3, it changes all that a handler can change in a task."""

    def after_step(self, run):
        if run.step == 4:
            run.task.layers[0].requires_grad_(False)
            run.task.layers[1].eval()

    def before_epoch(self, run):
        if run.epoch == 2:
            run.task.layers[2].dropout.p = 0.6


def last_state(config, goes_back):
    """Make eight steps, or first seven and then go back to step 3. Returns the fingerprint and the last metrics."""
    with ExitStack() as stack:
        config, world = enter_session(load_checked(config), stack)
        locked = stack.enter_context(LockedRunFolder(config, world))
        built = build_run(config, GivenObjects(), world, locked, Clock(), stack)
        trainer = built.trainer
        attach_only_users(built)
        locked.commit(trainer.config, trainer.state.progress)
        trainer.begin()
        if goes_back:
            trainer.run_steps(until=7)
            trainer.checkpointer.save_now()
            trainer.checkpointer.load(Checkpoint(trainer.folder.checkpoint(3), world.device))
            assert trainer.state.progress.step == 3
        trainer.run_steps()
        metrics = {name: value for name, value in trainer.logger.latest.items() if not name.startswith("perf/")}
        return trainer.checkpointer.fingerprints.take(), metrics


@pytest.mark.parametrize(
    ("processes", "strategy", "is_exact"),
    [
        (1, "ddp", False),
        (2, "ddp", False),
        (2, "zero2", False),
        (2, "zero3", False),
        (2, "fsdp", False),
        (2, "fsdp", True),
        (2, "zero1", True),
    ],
)
def test_going_back_gives_the_unbroken_runs_bits(on, processes, strategy, is_exact):
    traits = ["tied", "frozen", "dropout", "batchnorm"]
    config = exact.mixed(traits, strategy=strategy, exact=is_exact)
    config |= {"checkpoint": {"keep_every_steps": 3}, "callbacks": [{"_target_": f"{__name__}.Switching"}]}
    unbroken = on(processes, lambda: last_state(config | {"name": "unbroken"}, goes_back=False))
    assert on(processes, lambda: last_state(config | {"name": "back"}, goes_back=True)) == unbroken
