"""`accelerate launch runner/train.py`, torchrun and debug mode."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch

import runner
from runner.config.load import load_config
from runner.launch_settings.reconcile import reconcile
from tests.support import toys
from tests.support.commands import ROOT, accelerate, lockstep, run
from tests.support.runs import assert_close, history, summary, weights, written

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


def test_a_users_deepspeed_json_is_honoured():
    settings = {
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 64},
        "gradient_clipping": 1.0,
        "bf16": {"enabled": "auto"},
    }
    Path("ds.json").write_text(json.dumps(settings | {"train_batch_size": 11, "gradient_accumulation_steps": 2}))
    flags = ["--use_deepspeed", "--num_processes=2", "--deepspeed_config_file=ds.json"]
    accelerate(*flags, "-m", "runner.train", "--config", written(toys.language()), "train.clip_grad_norm=null")
    assert history("runs/config", "start")[0]["strategy"] == "zero1"
    assert load_config("runs/config/config.yaml").train.deepspeed == {"zero_optimization": {"reduce_bucket_size": 64}}
    assert_close(weights("runs/config"), toys.plain_language()[0].state_dict())


@pytest.mark.parametrize(
    ("name", "expected"),
    [*((name, name) for name in ("zero1", "zero2", "zero3", "fsdp", "ddp")), ("single", "ddp"), ("cpu", "ddp")],
)
def test_each_launch_file_means_its_strategy(name, expected, monkeypatch):
    from accelerate.commands import launch

    def start(options):
        config = reconcile(load_config(toys.noisy()), options.num_processes)
        seen.append((config.train.strategy, options.num_processes))

    seen = []
    monkeypatch.setattr(launch, "_run_torchrun", start)
    monkeypatch.setattr(launch, "simple_launcher", start)
    launch.launch_command(
        launch.launch_command_parser().parse_args(
            [f"--config_file={ROOT}/launch/{name}.yaml", "--main_process_port=0", "x.py"]
        )
    )
    assert seen == [(expected, 1 if name in ("single", "cpu") else 2)]


@pytest.mark.parametrize(
    ("variables", "overrides", "message"),
    [
        (
            {"MIXED_PRECISION": "bf16"},
            ["train.precision=fp32"],
            "train.precision=fp32, but accelerate's mixed_precision bf16",
        ),
        (
            {"DEEPSPEED_ZERO_STAGE": "3"},
            ["train.strategy=zero2"],
            "train.strategy=zero2, but accelerate's zero_stage 3",
        ),
        ({"USE_DEEPSPEED": "true"}, ["train.strategy=ddp"], "train.strategy=ddp, but accelerate asks for DeepSpeed"),
        ({"USE_FSDP": "true"}, ["train.strategy=zero3"], "but accelerate's --use_fsdp"),
        ({"MIXED_PRECISION": "fp8"}, [], "fp8 is not supported"),
        ({"GRADIENT_ACCUMULATION_STEPS": "8"}, [], "2 passes per step on 2 processes, but accelerate's .* is 8"),
        (
            {},
            ["train.deepspeed={gradient_clipping: 2}"],
            "clip_grad_norm=0.5, but gradient_clipping in train.deepspeed means 2",
        ),
        ({}, ["train.deepspeed={fp16: {enabled: true}}", "train.precision=bf16"], "precision=bf16, but fp16 in"),
        ({}, ["train.deepspeed={optimizer: {type: Adam}}"], "Move it to the config's optimizer"),
        ({}, ["train.offload=optimizer"], "does not work under ddp"),
    ],
)
def test_a_contradiction_names_both_sides(variables, overrides, message, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    with pytest.raises(runner.InputError, match=message):
        reconcile(load_config(toys.noisy(), overrides), 2)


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


def test_fit_works_in_a_script_under_torchrun():
    Path("script.py").write_text(
        "import runner\nfrom tests.support import toys\nrunner.fit(toys.language(), task=None)\n"
    )
    run("torchrun", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1", "script.py")
    assert history("runs/run", "start")[0]["processes"] == 2
    assert_close(weights("runs/run"), toys.plain_language()[0].state_dict())


def test_debug_mode_takes_any_config_many_times(tmp_path):
    state, overrides = (
        torch.get_rng_state(),
        ["data.workers=2", "train.compile=true", "train.offload=optimizer", "task.sample_bytes=0"],
    )
    results = [runner.fit("gpt-zero2", overrides=[*overrides, "task.model.layers=1"], debug=True) for _ in range(2)]
    assert results[0].metrics["val/loss"] == results[1].metrics["val/loss"]
    assert [result.step for result in results] == [5, 5]
    assert not list(tmp_path.iterdir()) and not (results[0].run_dir / "wandb").exists()
    assert torch.equal(state, torch.get_rng_state())


def test_breakpoint_works_in_debug_mode_and_targets_are_found_beside_the_config():
    Path("project").mkdir()
    Path("project/mine.py").write_text(
        "import runner\nclass Look(runner.Callback):\n  def before_run(self, run):\n    breakpoint()\n    pass\n"
    )
    config = written(toys.noisy(callbacks=[{"_target_": "mine.Look"}]), "project/config.yaml")
    assert "total is 5" in lockstep("run", config, "--debug", input="p f'total is {run.total_steps}'\nc\n")


def test_a_runs_own_config_works_from_anywhere(monkeypatch, tmp_path):
    Path("own_data.py").write_text(
        "import torch\ndef read(path):\n    return torch.utils.data.TensorDataset(*torch.load(path))\n"
    )
    torch.save(toys.points(20).tensors, "points.pt")
    runner.fit(
        toys.noisy(),
        overrides=["data.train={_target_: own_data.read, path: points.pt}"],
        callbacks=[toys.interrupt_at(1)],
    )
    del sys.modules["own_data"]
    monkeypatch.chdir("runs")
    assert (runner.fit("run/config.yaml").run_dir, summary("run")["restarts"]) == (tmp_path / "runs/run", 1)


def test_without_deepspeed_only_zero_is_missing():
    script = (
        "import sys, runner\nfrom tests.support import toys\n"
        "sys.modules.update(dict.fromkeys(['deepspeed', 'transformers', 'wandb', 'torchmetrics', 'accelerate']))\n"
        "runner.fit(toys.noisy())\n"
        "for overrides in (['train.strategy=zero2'], ['task={_target_: runner.hf.CausalLM, model: x}']):\n"
        "    try: runner.fit(toys.noisy(name='other'), overrides=overrides)\n"
        "    except runner.InputError as error: print(error)\n"
    )
    output = run(sys.executable, "-c", script)
    assert "Finished" in output and "pip install 'deepspeed" in output and "pip install '.[hf]'" in output
