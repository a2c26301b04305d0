"""A user's model under `train.parallel`, the tools on such a run, and what is refused."""

import json
import os
import signal
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import runner
import runner.hf
from runner.config.load import load_config
from runner.tools.plan.ledger import Kind
from runner.tools.plan.planner import Planner
from tests.support import language_models, parallel, toys
from tests.support.commands import lockstep
from tests.support.runs import assert_close, assert_same_run, curve, history, in_children, json_lines, weights, written


class Mlp(runner.tasks.Supervised):
    def __init__(self, hidden=12):
        super().__init__(nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 3)), metrics=["accuracy"])

    def parallelize(self, mesh):
        parallelize_module(self.model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})


def own(name="run", optimizer=None, **train):
    config = toys.noisy(name=name, task={"_target_": f"{__name__}.Mlp"}, optimizer=optimizer or {"lr": 0.02})
    config["train"] |= train
    return config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "train", "optimizer"),
    [
        ({"tensor": 2}, {"freeze": [{"params": "model.0", "until_step": 3}]}, None),
        ({"tensor": 2}, {"strategy": "fsdp"}, {"name": "Adagrad", "initial_accumulator_value": 0.1}),
    ],
)
def test_a_model_that_torchs_own_styles_split(fit_on, layout, train, optimizer):
    config = own("split", optimizer, parallel=layout, **train)
    fit_on(4, config, callbacks=[toys.interrupt_at(5)])
    split = fit_on(4, config).run_dir
    alone = runner.fit(own("alone", optimizer, **train)).run_dir
    assert_close(weights(split), weights(alone))
    for name in ("train/loss", "val/loss", "val/accuracy"):
        assert curve(split, name) == pytest.approx(curve(alone, name), abs=1e-5)


class WithASlope(Mlp):
    def __init__(self):
        super().__init__()
        self.model[1] = nn.PReLU()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_whole_weight_that_has_only_a_share_of_its_gradient_is_named(fit_on, strategy):
    config = own(parallel={"tensor": 2}, strategy=strategy) | {"task": {"_target_": f"{__name__}.WithASlope"}}
    with pytest.raises(runner.InputError, match=r"model\.1\.weight stays whole"):
        fit_on(2, config)


class Penalised(runner.hf.CausalLM):
    def forward(self, batch):
        return super().forward(batch) + 0.01 * sum(weight.square().sum() for weight in self.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tensor", "expert"])
def test_a_penalty_on_pieces_of_weights_is_refused(fit_on, kind):
    task = Penalised(language_models.causal_lm("Qwen3Moe", **parallel.MIXTURE).model)
    with pytest.raises(runner.InputError, match="each process only a piece"):
        fit_on(2, parallel.config("moe", parallel={kind: 2}) | {"task": None}, task=task)


@pytest.mark.slow
def test_a_kind_that_the_task_does_not_use_is_refused(fit_on):
    with pytest.raises(runner.InputError, match="context would do nothing"):
        fit_on(2, own(parallel={"context": 2}))


@pytest.mark.slow
@pytest.mark.parametrize("field", ["input_ids", "labels"])
def test_a_token_outside_a_split_vocabulary_fails(field):
    rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)} | {field: torch.arange(60, 68)}] * 6
    config = parallel.config("llama", parallel={"tensor": 2}) | {"data": {"batch_size": 6}}
    assert 0 not in in_children(2, lambda: runner.fit(config, train=rows))
    assert "IndexError" in history("runs/run", "fault")[0]["message"]


@pytest.mark.slow
def test_verify_passes_a_split_model():
    assert "DIFFERS" not in lockstep("verify", written(own(parallel={"tensor": 2})), "--steps=4")


@pytest.mark.slow
def test_the_tools_use_a_split_run_on_any_processes(fit_on, on):
    config = own(parallel={"tensor": 2}, exact=True)
    config["data"]["predict"] = config["data"]["val"]
    result = fit_on(2, config)
    runner.predict(result.run_dir, "one.jsonl")
    on(4, lambda: runner.predict(result.run_dir, "four.jsonl"))
    one, four = ([row["class"] for row in json_lines(f"{name}.jsonl")] for name in ("one", "four"))
    assert one == four and len(one) == 37
    assert "Reproduced" in lockstep("replay", result.run_dir, "--step=6")
    tuned = fit_on(
        2, own("tuned", {"lr": 0}, parallel={"tensor": 2}, init_from=str(result.run_dir / "model.safetensors"))
    )
    assert tuned.fingerprint == result.fingerprint


@pytest.mark.slow
def test_the_team_that_is_left_saves_when_a_process_is_killed():
    def kill(run):
        if run.rank == 1 and not history(run.run_dir, "fault"):
            os.kill(os.getpid(), signal.SIGKILL)

    config = own("broken", parallel={"tensor": 2})
    in_children(4, lambda: runner.fit(config, callbacks=[runner.on("before_step", kill, once=7)]))
    assert history("runs/broken", "fault")[0]["checkpoint"] == 6
    for name in ("broken", "unbroken"):
        assert in_children(4, lambda name=name: runner.fit(config | {"name": name})) == [0] * 4
    assert_same_run("runs/broken", "runs/unbroken")


@pytest.mark.slow
def test_generation_and_the_export_of_a_split_chat_model(fit_on):
    import transformers

    folder = language_models.save_model(folder=language_models.save_tokenizer(), tie_word_embeddings=True)
    chats = [
        {"messages": [{"role": "user", "content": "a" * n}, {"role": "assistant", "content": f"{n}"}]}
        for n in range(12)
    ]
    Path("chats.jsonl").write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))

    def config(name, **train):
        data = {"_target_": "runner.hf.Chat", "path": "chats.jsonl", "tokenizer": folder, "max_length": 96}
        task = {"_target_": "runner.hf.CausalLM", "model": folder, "generate": {"max_new_tokens": 3, "metrics": "chrf"}}
        sets = {"train": data | {"pack": True}, "val": data, "batch_size": 4, "micro_batch_size": 2}
        return toys.bare(
            name=name, task=task, data=sets, train={"steps": 3, **train}, optimizer={"lr": 1e-2, "eps": 1e-4}
        )

    split = fit_on(4, config("split", parallel={"tensor": 2, "context": 2}))
    alone = runner.fit(config("alone"))
    assert curve(split.run_dir, "val/chrf") == pytest.approx(curve(alone.run_dir, "val/chrf"))
    lockstep("export", split.run_dir, "--output=exported")
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported")
    assert_close(exported.state_dict(), alone.task.model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 300])
def test_long_packed_rows_need_no_dense_mask_and_give_the_same(window):
    task = language_models.causal_lm("Mistral", sliding_window=window)
    batch = torch.utils.data.default_collate(language_models.padded_rows(2, 1100, packed=True))
    expected = task.model(**batch, labels=task._labels(batch), use_cache=False).loss
    masks = []
    attend = torch.nn.functional.scaled_dot_product_attention
    with torch.profiler.profile(record_shapes=True) as profile:
        loss = task(batch)
    for event in profile.events():
        if event.name == f"aten::{attend.__name__}":
            masks.append(torch.Size(event.input_shapes[3]).numel())
    assert loss.item() == pytest.approx(expected.item(), abs=1e-6)
    assert max(masks) <= 2 * 300 * 600


class ByRank(toys.Augmented):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + int(os.environ["RANK"]), y


@pytest.mark.slow
def test_a_launch_refuses_a_size_that_does_not_divide_and_a_team_that_reads_other_samples(fit_on):
    with pytest.raises(
        runner.InputError, match=r"tensor is 2, which does not divide the model's 7 features in model.0"
    ):
        fit_on(2, own(parallel={"tensor": 2}), "task.hidden=7")
    overrides = [f"data.train._target_={__name__}.ByRank", "data.train.count=55", "data.allow_differences=true"]
    with pytest.raises(runner.InputError, match="Ranks 0 and 1 share a micro-batch"):
        fit_on(2, own(parallel={"tensor": 2}), *overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.parallel.tensor=3"], "tensor is 3, which does not divide the model's 4 attention heads"),
        (
            ["train.parallel={tensor: 2, context: 4}"],
            "context is 4, which does not divide the model's 2 attention heads",
        ),
        (["train.parallel.expert=2"], "has no experts"),
        (["train.parallel.context=2", "train.strategy=zero2"], "does not work under zero2"),
        (["train.parallel.tensor=2", "optimizer={name: Adafactor}"], "Adafactor, which is not element-wise"),
        (["train.parallel.tensor=2", "slurm.gpus_per_node=3"], "needs a multiple of 2 processes, and the run has 3"),
        (["train.parallel.tensor=4", "task={_target_: runner.hf.CausalLM, model: llama}"], "the model's 2 key heads"),
        (["train.parallel.expert=2", "task={_target_: runner.hf.CausalLM, model: llama}"], "it has no experts"),
        (["train.parallel.tensor=2", "task={_target_: runner.hf.Classifier, model: llama}"], "method parallelize"),
    ],
)
def test_check_refuses(overrides, message):
    from runner.tools.preflight import Preflight

    language_models.save_model(folder="llama")
    problems = [text for _, text in Preflight(print).check(load_config("gpt", overrides))]
    assert any(message in text for text in problems), problems


def test_one_process_is_refused_but_for_debugging():
    config = parallel.config("gpt", parallel={"tensor": 2})
    with pytest.raises(runner.InputError, match="needs a multiple of 2 processes, and the run has 1"):
        runner.fit(config)
    assert runner.fit(config, debug=True).status == "finished"


def test_the_plan_names_the_mildest_layout_that_fits(capsys):
    def plan(memory, *overrides):
        sizes = [
            "data.train.context=16384",
            "task.model={context: 16384, width: 256, heads: 8}",
            "data={batch_size: 8, micro_batch_size: 1}",
        ]
        with closing(Planner(load_config("gpt", [*sizes, *overrides]), 8)) as planner:
            return planner.report(memory * 2**20), planner.estimate({}).memory[Kind.ACTIVATIONS]

    fits, whole = plan(300)
    advice = capsys.readouterr().out.partition("With ")[2].partition(" it takes")[0].split()
    assert not fits and "train.parallel.context=2" in advice and "tensor" not in advice
    assert plan(300, *advice)[0]
    assert plan(300, "train.parallel.context=4")[1] == pytest.approx(whole / 4, rel=0.1)
