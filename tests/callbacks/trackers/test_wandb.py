"""The real wandb client, online and through `wandb sync`, against a server on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import runner
from tests.support import secrets, toys
from tests.support.commands import lockstep
from tests.support.runs import json_lines, written
from tests.support.wandb_server import KEY, SUMMARY, WandbServer

pytestmark = pytest.mark.slow

RUN = Path("run")


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with WandbServer() as server:
        monkeypatch.delenv("WANDB_MODE")
        settings = {
            "WANDB_BASE_URL": server.url,
            "WANDB_API_KEY": KEY,
            "WANDB_CONFIG_DIR": tmp_path / "settings",
            "NETRC": tmp_path / "netrc",
            # Should the client turn to any other host, the request ends here.
            **dict.fromkeys(("https_proxy", "HTTPS_PROXY"), server.url),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        yield server


def launch(until=None, callbacks=(), **wandb):
    config = toys.noisy(run_dir=str(RUN), log={"every_steps": 1, "wandb": wandb})
    return runner.fit(config, callbacks=[*callbacks, *([toys.interrupt_at(until)] if until else [])])


def wandb_command(*arguments):
    subprocess.run([sys.executable, "-m", "wandb", *map(str, arguments)], check=True, timeout=300)


def sync():
    wandb_command("sync", RUN / "wandb")


def only_run(server):
    (run,) = server.runs.values()
    return run


def assert_whole_curve(stored, run_dir=RUN):
    """W&B has the lines of metrics.jsonl, once each and in their order."""
    ours = json_lines(run_dir / "metrics.jsonl")
    names = {name for line in ours for name in line}
    assert [{name: row[name] for name in row.keys() & names} for row in stored.rows if "epoch" in row] == ours
    assert [row["_step"] for row in stored.rows] == list(range(len(stored.rows)))


@pytest.mark.parametrize(
    "plan",
    [
        "online offline sync online",
        "offline online offline sync",
        "offline offline sync clean offline sync",
    ],
)
def test_any_mix_of_launches_gives_one_curve(server, plan):
    left = plan.count("line")
    for action in plan.split():
        if action == "sync":
            sync()
        elif action == "clean":
            for part in RUN.glob("wandb/offline-run-*"):
                shutil.rmtree(part)
        else:
            left -= 1
            launch(left and 12 - 4 * left + 1, mode=action)
    assert_whole_curve(only_run(server))
    assert (only_run(server).state, only_run(server).summary["status"]) == ("finished", "finished")


def test_an_online_launch_sends_the_media_of_offline_ones(server):
    def media(run):
        run.log_text("note", f"at {run.step}")
        run.log_image("picture", torch.rand(3, 6, 5))

    callbacks = [runner.on("after_step", media, every=4)]
    log = {"every_steps": 1, "histograms_every_steps": 4, "wandb": {"mode": "offline"}}
    runner.fit(toys.noisy(run_dir=str(RUN), log=log), callbacks=[*callbacks, toys.interrupt_at(5)])
    launch(callbacks=callbacks)
    sync()
    rows = only_run(server).rows
    for name, steps in {"note": [4, 8, 12], "picture": [4, 8, 12], "parameters/model.0.weight": [4]}.items():
        assert [row["step"] for row in rows if name in row] == steps
    note, picture = (next(row[name]["path"] for row in rows if name in row) for name in ("note", "picture"))
    assert b"at 4" in server.uploads[note] and server.uploads[picture].startswith(b"\x89PNG")


def test_an_interrupted_run_is_preempted_and_a_failed_one_failed(server):
    def crash(run):
        raise runner.RunError("crash")

    def own_line(run):  # the step's val/ line comes after this one, in the next launch
        run.log({"other": 1.0})

    launch(4, [runner.on("after_step", own_line, once=4)])
    assert only_run(server).state == "preempted"
    with pytest.raises(runner.RunError, match="crash"):
        launch(callbacks=[runner.on("before_step", crash, once=7)])
    assert only_run(server).state == "failed"
    assert_whole_curve(only_run(server))


def test_a_run_that_a_release_began_goes_on_from_its_place(server):
    launch(5)
    summary = only_run(server).summary
    del summary["lockstep/sent"]
    only_run(server).files[SUMMARY][0] = json.dumps(summary | {"lockstep/place": 5 * 4})  # step 5's train/ line
    launch()
    assert_whole_curve(only_run(server))


def test_steps_that_a_server_never_got_are_in_the_next_offline_part(server, monkeypatch, capsys):
    class Impatient(subprocess.Popen):
        def wait(self, timeout=None):
            if timeout and server.stalling.wait(timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            return super().wait(timeout)

    server.stalled = ('"complete":true',)
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", Impatient)
        launch(5)
    assert "W&B did not finish" in capsys.readouterr().err
    only_run(server).files.clear()
    server.stalled = ()
    launch(mode="offline")
    sync()
    assert_whole_curve(only_run(server))


def test_a_self_hosted_login_counts_and_no_login_is_quietly_offline(server, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_API_KEY")
    launch(5)
    assert not server.runs and "W&B" not in capsys.readouterr().err

    wandb_command("login", "--host", server.url, KEY)
    assert server.url in Path("settings/settings").read_text()  # so that without the variable, all still goes there
    monkeypatch.delenv("WANDB_BASE_URL")
    launch()
    assert_whole_curve(only_run(server))


@pytest.mark.parametrize(
    ("wandb", "stalled", "cause"),
    [
        ({"entity": "taem"}, (), "entity taem not found"),
        ({"settings": {"api_key": "9" * 40}}, (), "401"),
        ({"settings": {"init_timeout": 1}}, ("query",), "deadline exceeded"),
    ],
    ids=["wrong entity", "wrong key", "slow start"],
)
def test_a_launch_that_goes_offline_says_why_and_how_to_send_it(server, capsys, wandb, stalled, cause):
    server.stalled = stalled
    launch(**wandb)
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "W&B" in line)
    assert cause in warning and f"wandb sync {RUN.absolute()}/wandb" in warning
    assert not server.runs
    if "entity" in wandb:
        wandb_command("sync", "--entity", "team", RUN / "wandb")
        assert_whole_curve(server.runs[f"team/lockstep/{(RUN / 'wandb/run-id').read_text()}"])


def test_damaged_lines_and_parts_are_passed_over(server):
    launch(7, mode="offline")
    (part,) = RUN.glob("wandb/offline-run-*/*.wandb")
    part.write_bytes(part.read_bytes()[:100].ljust(part.stat().st_size, b"\x04"))
    rows = (RUN / "metrics.jsonl").read_bytes().splitlines()
    for index, damage in enumerate([b'{"step": 1, "tra', b"\xff\x00", b"[2]", b'{"step": 4}']):
        rows[index] = damage.ljust(len(rows[index]))
    (RUN / "metrics.jsonl").write_bytes(b"\n".join([*rows, b""]))
    launch()
    assert [row["step"] for row in only_run(server).rows if "train/loss" in row] == list(range(5, 13))


def test_a_trial_of_an_agent_is_its_run_in_the_sweep_also_when_resumed_by_hand(server):
    wandb = {"project": "other", "id": "mine"}
    config = written(toys.noisy(run_dir="trial", log={"every_steps": 1, "wandb": wandb}))
    program = (
        "import sys, runner; from tests.support import toys\n"
        "runner.fit(sys.argv[1], overrides=sys.argv[2:], callbacks=[toys.interrupt_at(5)])"
    )
    server.sweep = yaml.safe_dump({"command": [sys.executable, "-c", program, config, "${args_no_hyphens}"]})
    server.trials = {"t1": {"optimizer.lr": 0.5}}
    wandb_command("agent", "--count", 1, "team/speech/s1")
    assert only_run(server).state == "preempted"

    assert "WANDB_RUN_ID" not in os.environ
    (run_dir,) = (path.parent for path in Path("trial").rglob("metrics.jsonl"))
    runner.fit(config, overrides=["optimizer.lr=0.5", f"run_dir={run_dir}"])
    assert list(server.runs) == ["team/speech/t1"]
    stored = only_run(server)
    assert (stored.fields["sweep"], stored.fields.get("displayName"), stored.state) == ("s1", None, "finished")
    assert json.loads(stored.fields["config"])["optimizer.lr"]["value"] == 0.5
    assert_whole_curve(stored, run_dir)


def test_wandb_keeps_no_secret(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "made-up-token")
    data = {"train": {"_target_": "tests.support.secrets.guarded", "token": "${HUB_TOKEN}"}, "batch_size": 16}
    wandb = {"mode": "offline", "config": {"apiKey": "made-up-key"}, "notes": "db://user:made-up-url@db.invalid"}
    file = written(toys.noisy(data=data, run_dir=str(RUN), log={"wandb": wandb}))
    key = f"log.wandb.settings.api_key={'made-up-' * 5}"
    lockstep("run", file, "data.train.password=made-up-password", key)
    (part,) = RUN.rglob("*.wandb")
    assert b"${HUB_TOKEN}" in part.read_bytes()
    assert secrets.leaks(RUN) == []
