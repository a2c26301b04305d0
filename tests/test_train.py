"""`accelerate launch runner/train.py`."""

import math
from pathlib import Path

import pytest
import torch

from tests.support import toys, tuned_job
from tests.support.commands import ROOT, accelerate
from tests.support.runs import summary, written

TRAIN = ROOT / "runner/train.py"


def test_the_bundled_gpt_trains_under_a_launch_file_and_prints_a_sample():
    short = [
        "train.steps=8",
        "data.limit_val=1",
        "task.sample_bytes=9",
        "task.model.layers=1",
        "log.wandb.mode=disabled",
    ]
    output = accelerate("--config_file", ROOT / "launch/zero3.yaml", "--mixed_precision=bf16", TRAIN, *short)
    assert output.count("this trains the bundled gpt") == output.count("A sample:\ndef ") == 1
    assert "2 processes on" in output and "zero3, bf16" in output
    assert summary("runs/gpt")["metrics"]["val/loss"] < math.log(256) - 0.5


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="with several GPUs, accelerate adds --multi_gpu itself")
def test_one_process_in_place_of_two_is_refused():
    output = accelerate("--num_processes", "2", TRAIN, "--config", written(toys.noisy()), code=1)
    assert "accelerate was asked for 2 processes, but started one" in output
    assert not Path("runs").exists()


def test_under_accelerate_a_message_comes_once_and_a_traceback_last():
    two = [
        "--multi_gpu",
        "--num_processes=2",
        TRAIN,
        "--config",
        written(toys.noisy(callbacks=toys.fault(step=2, rank=1))),
    ]
    assert accelerate(*two, "task._target_=nowhere.Net", code=1).count("there is no module nowhere") == 1
    output = accelerate(*two, code=1)
    assert output.strip("=\n ").endswith("ZeroDivisionError: the user's own bug"), output
    assert "Connection" not in output


@pytest.mark.slow
def test_the_main_job_compiled_by_inductor_follows_the_eager_run():
    tuned_job.assert_compiled_runs_follow_the_eager_one("train.device=cpu", [(2, "ddp"), (2, "fsdp")])
