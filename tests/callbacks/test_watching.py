"""The callbacks that watch a run. The watchdog's hang is in launcher/test_local.py, since it ends its process."""

import json
import os
import pty
import socket
import subprocess
import time

import pytest
import torch

import runner
from tests.support import toys
from tests.support.commands import LOCKSTEP, run
from tests.support.runs import assert_close, history, json_lines, summary, weights, written


class Sluggish(torch.utils.data.Dataset):
    def __init__(self, slow):
        self.data, self.slow = toys.points(200), slow

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        time.sleep(0.025 * (self.slow and os.environ["RANK"] == "1"))
        return self.data[index]


@pytest.mark.parametrize("cause", ["waits for data", "computes slowly", None])
def test_a_slow_rank_is_named(on, cause):
    def train():
        task, slowed = toys.supervised(), cause == "computes slowly" and os.environ["RANK"] == "1"
        task.register_forward_hook(lambda *_: time.sleep(0.15 if slowed else 0.05))
        config = toys.bare(data={"batch_size": 8}, train={"steps": 16}, guard={"slow_rank_steps": 4})
        runner.fit(config, task=task, train=Sluggish(cause == "waits for data"))

    on(2, train)
    named = [(each["rank"], each["host"], each["cause"]) for each in history("runs/run", "slow_rank")]
    assert named == [(1, socket.gethostname(), cause)] * bool(cause)


def test_a_long_first_step_validation_or_save_is_no_hang():
    script = (
        "import time, runner\nfrom tests.support import toys\n"
        "events = 'before_step', 'before_eval', 'before_save'\n"
        "slow = [runner.on(event, lambda run: time.sleep(3), once=1) for event in events]\n"
        "runner.fit(toys.noisy(guard={'hang_seconds': 2}), callbacks=slow)\n"
    )
    assert "Finished" in run("python", "-c", script)


def test_throughput_flops_and_time_are_accounted_for():
    config = toys.language(log={"every_steps": 3, "peak_tflops": 1e-6, "wandb": {"mode": "disabled"}})
    result = runner.fit(config)
    line = json_lines(result.run_dir / "metrics.jsonl")[-2]
    tokens = int((toys.Sentences(23).labels != -100).sum())
    assert line["perf/tokens_per_second"] / line["perf/samples_per_second"] == pytest.approx(tokens / 23, rel=1e-3)
    # Two FLOPs for each weight of three 7 by 7 layers and the head, at 18 positions, times three with backward.
    per_token = 3 * 2 * (3 * 49 + 77) * 18 / int((toys.Sentences(23).labels[:3] != -100).sum())
    assert line["perf/mfu"] == pytest.approx(per_token * line["perf/tokens_per_second"] / 1e6, rel=1e-3)
    assert 0 < line["perf/data_wait"] < 1 and line["perf/peak_memory_mb"] > 50
    assert_close(weights(result.run_dir), weights(runner.fit(toys.language(name="uncounted")).run_dir), 0)


def test_goodput_leaves_out_the_steps_that_were_lost():
    config = toys.noisy(checkpoint={"every_steps": 4})
    pause = runner.on("before_step", lambda run: time.sleep(1.1), once=5)
    with pytest.raises(ZeroDivisionError):
        runner.fit(config | {"callbacks": toys.fault(step=6)}, callbacks=[pause])
    done = summary(runner.fit(config).run_dir)
    assert done["seconds"]["lost"] > 1
    assert done["goodput"] == pytest.approx(done["seconds"]["steps"] / sum(done["seconds"].values()), abs=0.01)


def test_the_plan_the_record_and_the_profile(fit_on, capsys):
    run("git", "init", "--quiet")
    run("git", "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "--quiet", "--allow-empty", "-m", "x")
    result = fit_on(2, toys.language(), "log.profile={start: 3, steps: 2}")
    output = capsys.readouterr().out
    for text in (
        "2 processes on CPU, ddp, fp32",
        "273, 217 trainable",
        "11 samples in 4 micro-batches of up to 3",
        "12, 3 an epoch",
    ):
        assert output.count(text) == 1
    (start,) = history(result.run_dir, "start")
    assert (start["git"], start["versions"]["torch"]) == (run("git", "rev-parse", "HEAD").strip(), torch.__version__)
    for rank in (0, 1):
        events = json.loads((result.run_dir / f"profile/step-3-rank-{rank}.json").read_text())["traceEvents"]
        assert sum(event.get("name") == "aten::_fused_adamw_" for event in events) == 4  # two groups, two steps


def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    command = [LOCKSTEP, "run", written(toys.noisy()), "--processes=1"]
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}):
        os.close(theirs)
        shown = b""
        while b"Finished" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert all(part.encode() in shown for part in ("━", "12/12", "loss ", "lr ", "samples/s", "left"))
