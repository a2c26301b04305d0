"""Random things that people and clusters do to run folders."""

import contextlib
import io
import os
import re
import resource
import shutil
import signal
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runner
from runner.cli.commands.rewind import rewind
from runner.runtime.run_folder import read_lines
from runner.tools.export import export
from tests.support import toys
from tests.support.runs import assert_close, contents, in_child, json_lines, lines, saved_steps, summary, weights

pytestmark = pytest.mark.slow

ACTIONS = st.sampled_from(["stop", "kill", "fill", "move", "copy", "branch", "go back", "rewind", "cut", "cut"])
CHOICES = st.integers(0, 10**6)


def pick(items, choice):
    return items[choice % len(items)]


def disk_full(first, last):
    """No file can grow from step `first` to step `last`."""

    def limit(run):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        most = 1 if first <= run.step < last else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, resource.RLIM_INFINITY))

    return runner.on("after_step", limit)


def exported_step(run_dir):
    """The step that `export` takes for the best, and whether it says that this is not the best evaluation's."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        export(run_dir, "best", Path(tempfile.mkdtemp(dir="."), "export"))
    return int(re.search(r"step-(\d+)", out.getvalue())[1]), "warning" in err.getvalue()


class Folders:
    def __init__(self, unbroken):
        self.runs, self.unbroken, self.names = [Path("run-0")], unbroken, 0
        self.cut = set()  # the runs that have had a file cut, or come from one that has

    def launch(self, run_dir, *overrides, callbacks=()):
        starts = len(list(read_lines(run_dir / "history.jsonl")))
        config = toys.scored(run_dir=str(run_dir))
        code = in_child(lambda: runner.fit(config, overrides=overrides, callbacks=callbacks))
        assert code in (0, 75, -9) or (code == 1 and callbacks) or (code in (1, 2) and run_dir in self.cut)
        if code in (0, 75) and len(list(read_lines(run_dir / "history.jsonl"))) > starts:
            steps = Counter((line["step"], *line) for line in json_lines(run_dir / "metrics.jsonl"))
            assert set(steps.values()) == {1}
            assert all(line in lines(self.unbroken) for line in lines(run_dir))
            if best := summary(run_dir)["best"]:
                assert exported_step(run_dir)[0] == best["step"]
        return code

    def new_name(self, source):
        self.names += 1
        self.runs.append(name := Path(f"run-{self.names}"))
        self.cut |= {name} if source in self.cut else set()
        return name

    def do(self, action, run_dir, choice):
        step, saved = 1 + choice % 12, saved_steps(run_dir)
        checkpoint = saved and f"train.resume={run_dir}/checkpoints/step-{pick(saved, choice):08}"
        if action in ("stop", "kill", "fill") or not saved:
            kill = toys.kill_at(step, pick(["after_step", "before_save", "after_eval", "on_log"], choice // 12))
            trouble = {"kill": kill, "fill": disk_full(step, step + 1 + choice % 3)}
            self.launch(run_dir, callbacks=[trouble.get(action, toys.interrupt_at(step))])
        elif action == "move":
            run_dir.rename(self.new_name(run_dir))
            self.runs.remove(run_dir)
        elif action == "copy":
            shutil.copytree(run_dir, self.new_name(run_dir))
        elif action == "branch":
            before, branch = contents(run_dir), self.new_name(run_dir)
            if self.launch(branch, checkpoint, callbacks=[toys.kill_at(pick(saved, choice), "before_run")]) != -9:
                self.runs.remove(branch)
            assert contents(run_dir) == before
        elif action == "go back":
            self.launch(run_dir, checkpoint, callbacks=[toys.interrupt_at(step)])
        elif action == "rewind":
            code = in_child(lambda: rewind(run_dir, str(pick(saved, choice))))
            assert code == 0 or (code == 2 and run_dir in self.cut)
        else:
            path = pick(sorted(contents(run_dir)), choice)
            os.truncate(path, path.stat().st_size * (choice // 97 % 10) // 10)
            self.cut.add(run_dir)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return runner.fit(toys.scored(run_dir=str(tmp_path_factory.mktemp("unbroken")))).run_dir


@settings(max_examples=int(os.environ.get("LOCKSTEP_EXAMPLES", "12")))
@given(st.lists(st.tuples(ACTIONS, CHOICES, CHOICES), min_size=5, max_size=9))
def test_no_other_run_changes_no_step_doubles_and_the_best_is_exported(unbroken, actions):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        folders = Folders(unbroken)
        for action, which, choice in actions:
            run_dir = pick(folders.runs, which)
            others = {each: contents(each) for each in folders.runs if each != run_dir}
            folders.do(action, run_dir, choice)
            assert {each: contents(each) for each in others} == others
        for run_dir in folders.runs:
            code = folders.launch(run_dir)
            if run_dir not in folders.cut:
                assert code == 0
                assert_close(weights(run_dir), weights(unbroken), 0)
                if not any(action == "fill" for action, _, _ in actions):
                    assert lines(run_dir) == lines(unbroken)
