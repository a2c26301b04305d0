"""Weights that people already have, and other trainers' unfinished runs."""

import argparse
import datetime
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import runner
from runner.tools.export import export
from tests.support import toys
from tests.support.language_models import causal_lm, token_rows
from tests.support.runs import assert_close, curve, weights

STILL = {"optimizer": {"name": "SGD", "lr": 0.0}, "schedule": {"name": "constant"}}


def started_from(source, task, *overrides, data=None):
    config = toys.bare(data={"batch_size": 4}, train={"steps": 1, "init_from": str(source)}, **STILL)
    runner.fit(config, overrides=overrides, task=task, train=data or toys.points(4), debug=True)
    return task


def prefixed(prefix, state):
    return {prefix + name: each for name, each in state.items()}


FILES = {
    "plain.pt": lambda state: state,
    "parallel.pth": lambda state: prefixed("module.", state),
    "compiled.bin": lambda state: prefixed("_orig_mod.", state),
    "lightning.ckpt": lambda state: {
        "epoch": 3,
        "state_dict": prefixed("net.body.", state),
        "hyper_parameters": {"a": 1},
    },
    "loop.tar": lambda state: {
        "net": state,
        "optimizer": {"state": {}},
        "args": argparse.Namespace(),
        "loss": torch.ones(()),
    },
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_files_under_any_prefix(name, is_zip, capsys):
    state = toys.net().state_dict()
    torch.save(FILES[name](state), name, _use_new_zipfile_serialization=is_zip)
    assert_close(started_from(name, toys.supervised()).model.state_dict(), state, tolerance=0)
    assert "is the task's model.*" in capsys.readouterr().out


def test_a_new_head_is_asked_for_by_pattern(fit_on, capsys):
    torch.save(
        (old := nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Dropout(), nn.Linear(9, 1000))).state_dict(), "old.pt"
    )
    with pytest.raises(runner.InputError, match=r"model\.3\.weight is \[1000, 9\].*train\.init_skip"):
        started_from("old.pt", toys.supervised())
    config = toys.bare(
        data={"batch_size": 4}, train={"steps": 1, "init_from": "old.pt", "init_skip": "model.3"}, **STILL
    )
    result = fit_on(2, config, "train.strategy=fsdp", task=toys.supervised(), train=toys.points(4))
    assert_close(weights(result.run_dir), toys.supervised().state_dict() | prefixed("model.", old[:1].state_dict()), 0)
    assert "stay as the task built them: model.3.weight, model.3.bias" in capsys.readouterr().out


def test_what_is_unclear_or_unsafe_is_refused():
    state = toys.net().state_dict()
    torch.save({"raw": toys.net().state_dict(), "ema": state}, "two.pt")
    torch.save({"state_dict": state, "when": datetime.date(2020, 1, 1)}, "code.ckpt")
    Path("cut.pt").write_bytes(Path("two.pt").read_bytes()[:900])
    save_file(state | {"extra.weight": torch.ones(1)}, "more.safetensors")
    for name, message in [
        ("two.pt", r"several ways: its ema\.\* as the task's model\.\* or"),
        ("code.ckpt", "holds datetime.date.*weights_only=False"),
        ("cut.pt", "not a whole file"),
        ("more.safetensors", "has extra.weight, which the task has not"),
    ]:
        with pytest.raises(runner.InputError, match=message):
            started_from(name, toys.supervised())
    with pytest.raises(runner.InputError, match="init_skip: haed matches no weight"):
        started_from("two.pt", toys.supervised(), "train.init_skip=haed")
    assert_close(started_from("two.pt", toys.supervised(), "train.init_skip=raw").model.state_dict(), state, 0)


def test_a_hugging_face_folder_an_export_and_a_lora_run_from_a_full_one():
    tokens, rows, lora = torch.arange(8)[None], token_rows(8), {"target_modules": ["q_proj"]}
    task = {"_target_": "tests.support.language_models.causal_lm", "tie_word_embeddings": True}
    config = toys.bare(task=task, data={"batch_size": 4}, train={"steps": 3}, optimizer={"lr": 0.05})
    full = runner.fit(config, train=rows)
    adapted = runner.fit(config | {"name": "lora", "task": task | {"lora": lora}}, train=rows)
    full.task.model.save_pretrained("sharded", max_shard_size="20KB")
    for source, own, expected, skip in [
        ("sharded", None, full, []),
        (export(full.run_dir, "last", None), None, full, []),
        (full.run_dir, lora, full, ["train.init_skip=lora_*"]),
        (export(adapted.run_dir, "last", None, adapter=True), lora, adapted, []),
    ]:
        found = started_from(source, causal_lm(lora=own, tie_word_embeddings=True), *skip, data=rows)
        torch.testing.assert_close(found.model(tokens).logits, expected.task.model(tokens).logits)


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_a_half_finished_run_of_the_hugging_face_trainer_goes_on_as_it_would_have(fit_on, strategy, capsys):
    rows = [row | {"labels": torch.cat([torch.tensor([-100]), row["input_ids"][1:]])} for row in token_rows(12)]
    settings = {"learning_rate": 1e-3, "weight_decay": 0.1, "max_steps": 8, "save_steps": 4, "logging_steps": 1}
    settings |= {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential", "use_cpu": True}
    arguments = transformers.TrainingArguments("theirs", report_to="none", **settings)
    (trainer := transformers.Trainer(causal_lm().model, arguments, train_dataset=rows)).train()
    config = toys.bare(
        data={"batch_size": 4, "shuffle": False},
        train={"steps": 8, "clip_grad_norm": 1, "init_from": "theirs/checkpoint-4", "init_progress": True},
        optimizer={"lr": 1e-3, "weight_decay": 0.1, "no_decay": "*norm"},
        schedule={"name": "linear"},
    )
    for stop in (5, 99):
        objects = {"task": causal_lm(), "train": rows, "callbacks": [toys.interrupt_at(stop)]}
        result = fit_on(2, config, f"train.strategy={strategy}", **objects)
    assert (curve(result.run_dir, "step"), curve(result.run_dir, "epoch")) == ([5, 6, 7, 8], [1, 1, 2, 2])
    assert_close(weights(result.run_dir), prefixed("model.", trainer.model.state_dict()))
    assert "Not carried over: the order of the samples" in capsys.readouterr().out
    with pytest.raises(runner.InputError, match="its optimizer is no SGD"):
        runner.fit(config | STILL | {"name": "other"}, task=causal_lm(), train=rows)
    one_group = runner.fit(config | {"name": "one", "optimizer": {"lr": 1e-3}}, task=causal_lm(), train=rows)
    assert curve(one_group.run_dir) == pytest.approx(curve(result.run_dir), abs=1e-3)


def test_a_folder_in_which_transformers_has_renamed_the_weights():
    (saved := causal_lm("Mixtral", num_local_experts=2, initializer_range=0.1).model).save_pretrained("moe")
    task = started_from("moe", causal_lm("Mixtral", num_local_experts=2), data=token_rows(4))
    assert_close(task.model.state_dict(), saved.state_dict(), tolerance=0)


@pytest.mark.parametrize(
    "source", ["runs/first", "runs/first/model.safetensors", "runs/first/checkpoints/step-00000012"]
)
def test_init_from_starts_a_new_run_from_other_weights(fit_on, source):
    first = runner.fit(toys.language(name="first"))
    result = fit_on(
        2, toys.language(), f"train.init_from={source}", "optimizer.lr=0", "train.steps=1", "train.strategy=zero3"
    )
    assert result.step == 1
    assert_close(weights(result.run_dir), weights(first.run_dir), 0)
    with pytest.raises(runner.InputError, match=r"embedding.weight is \[11, 7\] in .* and \[11, 8\] here"):
        runner.fit(toys.language(name="wider"), overrides=[f"train.init_from={source}", "task.width=8"])
