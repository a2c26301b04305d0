"""The examples: in debug mode, across layouts and resumes, and for the results that they claim."""

import math
import sys
from pathlib import Path

import pytest
import transformers
from sklearn.metrics import f1_score

import runner
from runner.config.load import load_config
from runner.setup.check import load_checked
from runner.tools.export import export
from tests.support.commands import ROOT
from tests.support.language_models import save_tokenizer
from tests.support.runs import assert_same_run, curve, json_lines
from tests.support.toys import interrupt_at

NAMES = ["forecast", "separation", "distillation", "gan", "digits", "links"]


def example(name, tmp_path, *overrides):
    common = [
        f"run_dir={tmp_path}/{name}",
        f"import_paths={ROOT}/examples/digits",
        "log.wandb.mode=disabled",
        "train.device=cpu",
    ]
    return load_config(ROOT / f"examples/{name}/{name}.yaml", [*common, *overrides])


@pytest.mark.parametrize("name", NAMES)
def test_an_example_runs_on_one_process_and_two_and_resumes_exactly(name, tmp_path, fit_on):
    assert math.isfinite(runner.fit(example(name, tmp_path), debug=True).last_loss)
    config = example(name, tmp_path, "train.steps=8", "log.every_steps=1")
    unbroken = fit_on(2, config, "run_dir=unbroken")
    fit_on(2, config, callbacks=[interrupt_at(3)])
    assert_same_run(fit_on(2, config).run_dir, unbroken.run_dir)
    assert curve(runner.fit(config, overrides=["run_dir=alone"]).run_dir) == pytest.approx(curve("unbroken"), rel=1e-3)


@pytest.mark.parametrize("name", ["lightning", "contrastive", "pretrain"])
def test_an_exact_example_has_the_same_bits_on_one_process_and_two_across_a_resume(name, tmp_path, fit_on):
    config = example(
        name, tmp_path, f"work_dir={ROOT}", f"import_paths={ROOT}/examples/{name}", "train.steps=6", "data.limit_val=1"
    )
    fit_on(2, config, callbacks=[interrupt_at(3)])
    assert_same_run(fit_on(2, config).run_dir, runner.fit(config, overrides=[f"run_dir={tmp_path}/alone"]).run_dir)


def test_the_forecast_beats_seasonal_naive(tmp_path):
    metrics = runner.fit(example("forecast", tmp_path)).metrics
    assert metrics["val/mae"] < metrics["val/seasonal_naive_mae"]


def test_separation_improves_si_sdr(tmp_path):
    assert runner.fit(example("separation", tmp_path, "train.epochs=3")).best["value"] > 5


def test_the_digits_classifier_and_its_f1(tmp_path):
    result = runner.fit(example("digits", tmp_path))
    images, labels = sys.modules["digits"].split("test").tensors
    predicted = runner.load_task(result.run_dir, "best").model(images).argmax(1)
    assert result.metrics["test/accuracy"] >= 0.96
    assert result.metrics["test/f1"] == pytest.approx(f1_score(labels, predicted, average="macro"))


def test_held_out_links_are_predicted(tmp_path):
    assert runner.fit(example("links", tmp_path)).metrics["test/auc"] > 0.8


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*/*.yaml")), ids=lambda path: path.stem)
def test_every_config_is_sound_also_those_that_download_a_model(path):
    assert load_checked(path).name == path.stem


@pytest.mark.slow
def test_each_stage_of_a_language_models_life_has_the_same_bits_on_one_process_and_two_across_a_resume(fit_on):
    Path("examples").symlink_to(ROOT / "examples")
    offline = {"1-text": [f"data.train.tokenizer={save_tokenizer()}", "task.model.config.vocab_size=272"]}
    offline["1-text"].append("data.batch_schedule=[{batch_size: 4, until_step: 1}, {batch_size: 8, until_tokens: 300}]")
    for path in sorted(ROOT.glob("examples/clock/*.yaml")):
        short = ["train.steps=4", "data.limit_val=1", "log.wandb.mode=disabled", "train.device=cpu"]
        config = load_config(path, [*short, *offline.get(path.stem, [])])
        fit_on(2, config, callbacks=[interrupt_at(2)])
        resumed = fit_on(2, config)
        assert_same_run(resumed.run_dir, runner.fit(config, overrides=[f"run_dir=alone/{path.stem}"]).run_dir)
        exported = export(resumed.run_dir, "last", None)

    model = transformers.AutoModelForCausalLM.from_pretrained(exported)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    lengths = []
    for record in json_lines("examples/clock/questions.jsonl")[:8]:  # the one batch that was validated
        chat = [{"role": "user", "content": record["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        lengths.append(model.generate(**prompt).shape[1] - prompt["input_ids"].shape[1])
    assert sum(lengths) / 8 == pytest.approx(resumed.metrics["val/length"])
