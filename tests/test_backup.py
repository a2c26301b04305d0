"""A run with a mirror, through random sequences of train, kill, purge, restore, rewind and branch.

Each launch nudges the weights in its own way, so no two attempts are alike. A handler notes every step's weights, from
which the score follows, in a file that nothing purges. That file is the truth which the run is compared with.
"""

import contextlib
import itertools
import json
import os
import shutil
import signal
import tempfile
import zlib
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import runner
from runner.checkpoint import manifest
from runner.checkpoint.format import Checkpoint
from runner.cli.commands.rewind import rewind
from runner.cli.commands.status import describe
from runner.runtime.run_folder import RunFolder
from runner.tools.export import export
from tests.support import toys
from tests.support.runs import contents, in_child, json_lines, saved_steps

pytestmark = pytest.mark.slow

STEPS, MILESTONE = 24, 4
WEIGHT = "model.0.weight"
ACTIONS = ["train", "train", "kill", "purge", "purge", "restore", "back up", "rewind", "rewind", "undo", "branch"]


def digest(weight):
    return zlib.crc32(weight.detach().numpy().tobytes())


class Witness(runner.Callback):
    """Scores a step by its weights, and notes those that it came from. It ends the launch after `steps`."""

    def __init__(self, steps, kills=False):
        self.steps, self.kills = steps, kills
        self.nudge = len(json_lines("truth.jsonl")) / 1e4

    def before_run(self, run):
        self.last = run.step + self.steps
        Path("began").write_text(json.dumps([run.step, digest(run.task.state_dict()[WEIGHT])]))

    def before_step(self, run):
        weight = run.task.state_dict()[WEIGHT]
        self.before = run.step, digest(weight)
        weight.add_(self.nudge)

    def after_step(self, run):
        with Path("truth.jsonl").open("a") as file:
            file.write(json.dumps([[run.step, digest(run.task.state_dict()[WEIGHT])], self.before]) + "\n")
        if run.step == self.last:
            die() if self.kills else run.interrupt()

    def after_eval(self, run):
        run.log({"score": digest(run.task.state_dict()[WEIGHT]) % 10**5})


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_file_operation(number):
    """Kill this process at one of its renames, deletions and copies, in the folder or in the mirror."""
    count = itertools.count(1)

    def counted(function):
        return lambda *args, **kwargs: die() if next(count) == number else function(*args, **kwargs)

    for module, name in [(os, "rename"), (os, "replace"), (os, "remove"), (shutil, "copyfile")]:
        setattr(module, name, counted(getattr(module, name)))


def state_in(checkpoint):
    saved = Checkpoint(checkpoint)
    return saved["state/progress"]["step"], digest(saved[f"model/{WEIGHT}"])


def whole_checkpoints(*folders):
    paths = [path for folder in folders for path in folder.glob("checkpoints/*step-*")]
    return [path for path in paths if not path.name.startswith(".") and not manifest.fault(path)]


def states_up_to(state):
    """The weights after each step on the way to this one."""
    parents = {tuple(after): tuple(before) for after, before in json_lines("truth.jsonl")}
    found = {}
    while state[0]:
        found[state[0]] = state[1]
        state = parents[state]
    return found


def milestones(folder):
    """The states of those in a folder, set aside or not."""
    return {state for state in map(state_in, whole_checkpoints(folder)) if state[0] % MILESTONE == 0}


def pick(items, choice):
    return items[choice % len(items)]


class Run:
    def __init__(self, name, parent=None):
        self.folder, self.mirror, self.backup = Path(name), Path("far", name), Path("old", name)
        self.resume = [f"train.resume={parent}"] if parent else []
        self.mirrored = set()  # the milestones that the mirror has ever had
        self.head = None  # the state that the next launch must go on from, where that is known
        self.is_mirrored = False  # whether the mirror has all that the folder has
        self.may_have_gaps = False  # whether something was purged that only the folder had

    def launch(self, *overrides, steps=99, kills=False, dies_at=None):
        config = toys.noisy(
            name=self.folder.name,
            run_dir=str(self.folder),
            train={"steps": STEPS, "device": "cpu"},
            schedule={"name": "constant"},
            eval={"every_steps": 2, "monitor": "score", "mode": "min"},
            checkpoint={"every_steps": 2, "keep": 1, "keep_every_steps": MILESTONE, "mirror": str(self.mirror)},
            log={"every_steps": 1, "wandb": {"mode": "disabled"}},
        )

        def fit():
            if dies_at:
                die_at_file_operation(dies_at)
            return runner.fit(config, overrides=[*self.resume, *overrides], callbacks=[Witness(steps, kills)])

        Path("began").unlink(missing_ok=True)
        code = in_child(fit)
        if self.head and Path("began").exists():
            assert tuple(json.loads(Path("began").read_text())) == self.head
        self.is_mirrored = code in (0, 75)
        self.head = self.check_one_history() if self.is_mirrored else None
        return code

    def check_one_history(self):
        steps = saved_steps(self.folder)
        head = state_in(RunFolder(self.folder).checkpoint(steps[-1]))
        truth = states_up_to(head)
        for folder in (self.folder, self.mirror):
            current = [state_in(path) for path in whole_checkpoints(folder) if path.name.startswith("step-")]
            assert head in current and set(current) <= truth.items()
        # An interrupted step's validation is left for the next launch.
        evaluated = [step for step in sorted(truth) if step % 2 == 0]
        scores = {step: truth[step] % 10**5 for step in evaluated}
        for folder in (self.folder, self.mirror):
            logged = [(line["step"], line["score"]) for line in json_lines(folder / "metrics.jsonl") if "score" in line]
            assert set(logged) <= scores.items() and len(set(logged)) == len(logged)
            assert self.may_have_gaps or [step for step, _ in logged] in (evaluated, evaluated[:-1])
        best = describe([RunFolder(self.folder)])[0]["best"]
        assert self.may_have_gaps or best == min((score for _, score in logged), default=None)
        if best is not None:
            exported = load_file(export(self.folder, "best", None) / "model.safetensors")
            assert digest(exported["0.weight"]) % 10**5 == best
            assert self.may_have_gaps or best in [state_in(path)[1] % 10**5 for path in whole_checkpoints(self.mirror)]
        return head

    def do(self, action, choice):
        before = milestones(self.folder)
        getattr(self, action.replace(" ", "_"))(choice)
        assert action in ("purge", "restore") or before <= milestones(self.folder)
        assert self.mirrored <= milestones(self.mirror)
        self.mirrored = milestones(self.mirror)

    def train(self, choice):
        assert self.launch(steps=1 + choice % 9) in (0, 75) or self.may_have_gaps

    def kill(self, choice):
        self.launch(steps=1 + choice % 9, kills=True, dies_at=pick([None, 1 + choice // 9 % 60], choice // 540))

    def purge(self, choice):
        names = ["", "checkpoints", "metrics.jsonl", "history.jsonl", "summary.json", "lockstep.json"]
        paths = [*(self.folder / name for name in names), *sorted(self.folder.glob("checkpoints/step-*")) * 2]
        for path in (pick(paths, choice), pick(paths, choice // 31)):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        self.note_loss()

    def back_up(self, choice):
        if self.folder.exists() and self.is_mirrored:
            shutil.rmtree(self.backup, ignore_errors=True)
            shutil.copytree(self.folder, self.backup)

    def restore(self, choice):
        if self.backup.exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            shutil.copytree(self.backup, self.folder)
            self.note_loss()

    def note_loss(self):
        if not self.is_mirrored:
            self.head, self.may_have_gaps = None, True

    def rewind(self, choice):
        if self.head and self.is_mirrored and self.launch(steps=1) in (0, 75):
            step = pick(sorted({*saved_steps(self.folder), *saved_steps(self.mirror)}), choice)
            state = step, states_up_to(self.head)[step]
            rewind(self.folder, str(step))
            self.head, self.is_mirrored = state, False

    def undo(self, choice):
        aside = sorted(path for path in whole_checkpoints(self.folder, self.mirror) if "aside" in path.name)
        aside = [self.folder / "checkpoints" / path.name for path in aside]
        used = f"train.resume={pick(aside, choice)}" if aside else None
        if aside and self.is_mirrored and used not in self.resume:
            source = pick(aside, choice)
            self.head = state_in(source if source.exists() else self.mirror / "checkpoints" / source.name)
            self.resume = [used]
            assert self.launch(steps=1 + choice % 3) in (0, 75)


@settings(max_examples=int(os.environ.get("LOCKSTEP_EXAMPLES", "12")), phases=[Phase.generate])
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 10**6), st.booleans()), min_size=6, max_size=12))
def test_nothing_that_was_to_be_kept_is_gone_and_the_best_is_the_best_of_this_history(actions):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        runs = [Run("first")]
        runs[0].do("train", 8)
        for action, choice, takes_latest in actions:
            run = runs[-1] if takes_latest else runs[0]
            sources = whole_checkpoints(run.folder)
            if action != "branch":
                run.do(action, choice)
            elif sources and run.is_mirrored:
                before = contents(run.folder), contents(run.mirror)
                branch = Run(f"branch-{len(runs)}", source := pick(sorted(sources), choice))
                branch.head, branch.may_have_gaps = state_in(source), run.may_have_gaps
                branch.do("train", choice)
                assert (contents(run.folder), contents(run.mirror)) == before
                runs.append(branch)
        for run in runs:
            assert run.launch() == 0 or run.may_have_gaps
            assert run.mirrored <= milestones(run.mirror)
