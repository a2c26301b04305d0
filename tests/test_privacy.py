"""No secret reaches what a run leaves behind, and what it leaves is no more readable than its config."""

import os
import stat
from pathlib import Path

import lightning
import pytest
import torch
import yaml

import runner
from runner.cli.commands.rewind import rewind
from runner.config.load import load_config
from runner.runtime.privacy import keep_as_private
from tests.support import secrets, toys
from tests.support.commands import lockstep
from tests.support.runs import summary

RUN, MIRROR = Path("runs/job"), Path("far")


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "made-up-token")
    data = {"_target_": "tests.support.secrets.guarded", "token": "${HUB_TOKEN}", "password": "made-up-password"}
    config = toys.scored(schedule={"name": "constant"}, name="job")
    config["data"] |= {"train": data, "val": dict(data)}
    config["checkpoint"]["mirror"] = str(MIRROR)
    Path("job.yaml").write_text(yaml.safe_dump(config))
    return "job.yaml"


def test_validation_data_an_error_and_a_rewind_leak_nothing(job, monkeypatch):
    def fail(run):
        raise ConnectionError(f"refused {os.environ['HUB_TOKEN']}")

    runner.fit(job, callbacks=[toys.interrupt_at(5)])
    monkeypatch.setenv("HUB_TOKEN", "made-up-token-rotated")
    changed = ["data.shuffle=false", "train.allow_changes=[data]"]
    assert runner.fit(job, overrides=changed).best["step"] == 4
    rewind(RUN, "4")
    passwords = [f"data.{split}.password=made-up-password" for split in ("train", "val")]
    data = load_config(RUN / "config.yaml", passwords).data
    assert data.shuffle and data.train["token"] == "made-up-token-rotated"
    with pytest.raises(ConnectionError):
        runner.fit(job, callbacks=[runner.on("after_step", fail)])
    assert summary(RUN)["error"] == "ConnectionError: refused <secret>"
    assert secrets.leaks(RUN, MIRROR) == []


def test_the_hyperparameters_of_a_module_leak_nothing():
    class Module(lightning.LightningModule):
        def __init__(self, api_key):
            super().__init__()
            self.save_hyperparameters()
            self.api_key, self.net = api_key, toys.net()

        def training_step(self, batch):
            return self.net(batch[0]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    for key, stop in [("made-up-one", 1), ("made-up-two", 9)]:
        given = {"task": runner.tasks.Lightning(Module(key)), "callbacks": [toys.interrupt_at(stop)]}
        result = runner.fit(toys.bare(data={"batch_size": 4}, train={"steps": 2}), train=toys.points(8), **given)
    assert result.status == "finished" and secrets.leaks(result.run_dir) == []


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_checkpoints_the_mirror_a_branch_and_the_report_are_as_private_as_the_config(open_folder, job, mode):
    Path(job).chmod(mode)
    runner.fit(job, callbacks=[toys.interrupt_at(2)])
    branch = yaml.safe_load(Path(job).read_text()) | {"name": "branch", "checkpoint": {}}
    runner.fit(branch, overrides=[f"train.resume={RUN}/checkpoints/step-00000002"], callbacks=[toys.interrupt_at(3)])
    lockstep("report", RUN)
    copies = [RUN / "checkpoints", RUN / "report.html", Path("runs/branch/checkpoints"), *MIRROR.iterdir()]
    assert {path.stat().st_mode & 0o044 for path in copies} == {mode & 0o044}


@pytest.mark.parametrize(
    ("folder", "file", "expected"), [(0o755, 0o644, 0o644), (0o755, 0o640, 0o640), (0o700, 0o644, 0o600)]
)
def test_a_source_is_as_private_as_it_is_or_as_its_folder(open_folder, folder, file, expected):
    Path("home").mkdir(folder)
    Path("home/source").touch(file)
    Path("copy").touch()
    keep_as_private(Path("copy"), [Path("home/source"), Path("missing")])
    assert stat.S_IMODE(Path("copy").stat().st_mode) == expected
