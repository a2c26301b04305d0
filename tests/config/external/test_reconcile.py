"""What accelerate and a DeepSpeed JSON were told."""

import json
from pathlib import Path

import pytest
import torch

import runner
from runner.config.external.reconcile import reconcile
from runner.config.load import load_config
from runner.distributed.sharding.zero_settings import engine_settings
from runner.setup.check import load_checked
from tests.support import toys
from tests.support.commands import ROOT, accelerate
from tests.support.runs import assert_close, history, weights, written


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
        ({"GRADIENT_ACCUMULATION_STEPS": "8"}, [], "2 micro-batches per step on 2 processes, but accelerate's .* is 8"),
        (
            {},
            ["train.deepspeed={gradient_clipping: 2}"],
            "clip_grad_norm=0.5, but gradient_clipping in train.deepspeed means 2",
        ),
        ({}, ["train.deepspeed={fp16: {enabled: true}}", "train.precision=bf16"], "precision=bf16, but fp16 in"),
        ({}, ["train.deepspeed={optimizer: {type: Adam}}"], "Move it to the config's optimizer"),
        ({}, ["train.offload=optimizer"], "does not work under ddp"),
        (
            {},
            ["train.offload=optimizer", "train.deepspeed={zero_optimization: {offload_optimizer: {device: none}}}"],
            "train.offload=optimizer, but offload_optimizer in train.deepspeed has the device none",
        ),
    ],
)
def test_a_contradiction_names_both_sides(variables, overrides, message, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    with pytest.raises(runner.InputError, match=message):
        reconcile(load_config(toys.noisy(), overrides), 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"gradient_clipping": -1}', "gradient_clipping in ds.json cannot be -1"),
        ('{"train_batch_size": true}', "train_batch_size in ds.json cannot be True"),
        ('{"train_batch_size": 2.000}', "train_batch_size in ds.json, write 2000 or 2"),
        ('{"zero_optimization": {"stage": "${zero.stage}"}}', "ds.json:1: zero_optimization.stage has"),
        ('{"gradient_accumulation_steps": 0}', "gradient_accumulation_steps in ds.json cannot be 0"),
        ('{"zero_optimization": {"stage": 4}}', "stage in ds.json cannot be 4"),
        ('{"zero_optimization": true}', "zero_optimization in ds.json cannot be True"),
        ('{"fp16": "auto"}', "fp16 in ds.json cannot be 'auto'"),
        ('{"gradient_clipping": 0}', "clip_grad_norm=0.5, but gradient_clipping in ds.json"),
        ('{"fp16": {"enabled": "yes please"}}', "fp16.enabled in ds.json cannot be 'yes please'"),
        ('{"torch_autocast": {"enabled": true, "dtype": "fp8"}}', "torch_autocast.dtype in ds.json cannot be 'fp8'"),
        ('{"zero_optimization": {"offload_param": {"device": "gpu"}}}', "offload device in ds.json cannot be 'gpu'"),
        ("[]", "ds.json: a DeepSpeed config is a JSON object"),
    ],
)
def test_a_wrong_deepspeed_json_is_refused_ahead_of_a_launch(content, message):
    Path("ds.json").write_text(content)
    with pytest.raises(runner.InputError, match=message):
        load_checked(toys.noisy(), ["train.deepspeed=ds.json"])


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_runs_own_config_needs_no_reconciling(stage):
    settings = {"zero_optimization": {"stage": stage}, "gradient_clipping": 0, "gradient_accumulation_steps": 4}
    given = toys.bare(data={"batch_size": 16}, train={"steps": 1, "deepspeed": settings})
    config = reconcile(load_config(given), 2)
    assert (config.train.clip_grad_norm, config.data.micro_batch_size) == (None, 2)
    assert reconcile(config, 3) == config


@pytest.mark.parametrize(("dtype", "precision"), [("torch.bfloat16", "bf16"), ("BF16", "bf16"), ("half", "fp16")])
def test_deepspeeds_spellings_are_understood(dtype, precision):
    settings = {"zero_optimization": {"stage": 1.0}, "torch_autocast": {"enabled": True, "dtype": dtype}}
    train = reconcile(load_config(toys.bare(train={"steps": 1, "deepspeed": settings})), 2).train
    assert (train.strategy, train.precision) == ("zero1", precision)


@pytest.mark.parametrize("section", [{"pin_memory": True}, {"pin_memory": True, "device": "auto"}])
def test_an_offload_section_without_a_device_keeps_the_configs(section):
    train = {"steps": 1, "offload": "optimizer", "deepspeed": {"zero_optimization": {"offload_optimizer": section}}}
    settings = engine_settings(reconcile(load_config(toys.bare(train=train)), 2).train, torch.device("cpu"), toys.net())
    assert settings["zero_optimization"]["offload_optimizer"] == {"device": "cpu", "pin_memory": True}


def test_a_deepspeed_json_is_read_as_it_was_meant_and_recorded_with_its_references(monkeypatch):
    monkeypatch.setenv("LOGS", "/made/up")
    zero = {"stage": "2", "overlap_comm": "false", "contiguous_gradients": "no"}
    settings = {"zero_optimization": zero, "bf16": {"enabled": "False"}, "csv_monitor": {"output_path": "$LOGS/csv"}}
    Path("ds.json").write_text(json.dumps(settings))
    config = reconcile(load_config(toys.noisy(), ["train.deepspeed=ds.json"]), 1)
    assert (config.train.strategy, config.train.precision) == ("zero2", "fp32")
    assert config.train.deepspeed == {
        "zero_optimization": {"overlap_comm": False, "contiguous_gradients": False},
        "csv_monitor": {"output_path": "/made/up/csv"},
    }
    assert config.recorded()["train"]["deepspeed"]["csv_monitor"] == {"output_path": "${LOGS}/csv"}
    assert config.origin.files == (Path("ds.json").absolute(),)


LEFT_TO_THE_TRAINER = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto", "sub_group_size": 1e9},
}


def test_sections_that_are_all_auto_give_way_to_the_configs(capsys):
    Path("ds.json").write_text(json.dumps(LEFT_TO_THE_TRAINER))
    config = reconcile(load_checked(toys.noisy(), ["train.deepspeed=ds.json"]), 1)
    assert list(config.train.deepspeed) == ["zero_optimization"] and config.optimizer.arguments == {"lr": 0.02}
    warnings = [line for line in capsys.readouterr().err.splitlines() if "ds.json" in line]
    assert warnings == ["warning: WarmupLR in ds.json is not used. The config's schedule is, and that is one_cycle."]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": {"params": {"lr": "auto", "eps": 1e-6}}}, r"ds.json sets optimizer.params.eps\. Move it"),
        (
            {"zero_optimization": {"stage": 3, "max_reuse_distance": 0}},
            r"ds.json, DeepSpeed rejects the key zero_optimization.max_reuse_distance. Did you mean stage3_max_reuse",
        ),
        (
            {"zero_optimization": {"offload_optimizer": {"pin": True}}},
            "the key zero_optimization.offload_optimizer.pin",
        ),
        ({"zero_optimization": {"reduce_bucket_size": -1}}, "zero_optimization.reduce_bucket_size: .* greater"),
        ({"compile": {"disable": False}}, "rejects the key compile.disable"),
        ({"communication_data_type": "fp7"}, "ds.json, DeepSpeed rejects .*communication_data_type"),
    ],
)
def test_a_setting_that_would_be_lost_or_rejected_is_named(settings, message):
    Path("ds.json").write_text(json.dumps(settings))
    with pytest.raises(runner.InputError, match=message):
        load_checked(toys.noisy(), ["train.deepspeed=ds.json"])
