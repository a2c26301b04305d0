"""Predictions: one row for each sample, in order, on any layout and after an interruption."""

import csv
import os
import signal
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import runner
from runner.datasets import rows
from runner.tools import predict
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.language_models import save_model, save_tokenizer
from tests.support.runs import contents, in_child, json_lines


def unlabelled(count=37):
    return TensorDataset(toys.points(count, 3).tensors[0])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(unlabelled().tensors[0])


def expected_scores(run_dir):
    return runner.load_task(run_dir, "best").model(*unlabelled().tensors).softmax(1).detach()


def test_classes_with_their_scores_on_any_layout(on):
    config = toys.noisy()
    config["task"]["classes"] = ["low", "=mid", "high"]
    run_dir = runner.fit(config).run_dir
    before, scores = contents(run_dir), expected_scores(run_dir)
    lockstep("predict", run_dir, "--output=a.csv", "--processes=2", f"data.predict._target_={__name__}.unlabelled")
    on(3, lambda: runner.predict(run_dir, "b.parquet", data=Stream(), overrides=["train.strategy=fsdp"]))
    runner.predict(run_dir, "c.jsonl", data=DataLoader(toys.points(37, 3), 5, shuffle=True, drop_last=True))
    assert contents(run_dir) == before
    names = [config["task"]["classes"][each] for each in scores.argmax(1)]
    for found in (pyarrow.parquet.read_table("b.parquet").to_pylist(), json_lines("c.jsonl")):
        assert [row["class"] for row in found] == names
        torch.testing.assert_close(torch.tensor([row["scores"] for row in found]), scores)
    table = list(csv.DictReader(Path("a.csv").read_text("utf-8-sig").splitlines()))
    assert "=mid" in names
    assert [row["class"] for row in table] == [name.replace("=", "'=") for name in names]
    assert [float(row["score"]) for row in table] == pytest.approx(scores.amax(1).tolist(), abs=1e-6)
    assert not list(Path().glob(".*"))
    for output, message in [
        ("a.csv", "is there already"),
        ("a.txt", "does not end in"),
        ("d.csv", "data.predict is not set"),
    ]:
        with pytest.raises(runner.InputError, match=message):
            runner.predict(run_dir, output, data=None if output == "d.csv" else unlabelled())


@pytest.mark.parametrize("data", [unlabelled(), Stream()])
def test_a_killed_prediction_goes_on_with_another_process_count(on, monkeypatch, capsys, data):
    run_dir, add = runner.fit(toys.noisy()).run_dir, rows.RowWriter.add

    def add_and_die(self, new, place):
        add(self, new, place)
        if self.rows > 16:
            self.close()  # so that rows are on disk which no note counts
            os.kill(os.getpid(), signal.SIGKILL)

    with monkeypatch.context() as patch:
        patch.setattr(predict, "_COMMIT_SECONDS", 0)
        patch.setattr(rows.RowWriter, "add", add_and_die)
        assert in_child(lambda: runner.predict(run_dir, "a.jsonl", data=data)) == -signal.SIGKILL
    assert not Path("a.jsonl").exists()
    on(2, lambda: runner.predict(run_dir, "a.jsonl", data=data))
    assert "after the 16 rows" in capsys.readouterr().out
    torch.testing.assert_close(torch.tensor([row["scores"] for row in json_lines("a.jsonl")]), expected_scores(run_dir))


def test_a_parquet_column_takes_the_type_of_all_its_values(monkeypatch):
    monkeypatch.setattr(rows, "_PARQUET_BYTES", 1)
    values = [{"a": None, "b": []}, {"a": 1, "b": ["x"]}, {"a": 0.5, "b": []}]
    writer = rows.RowWriter(Path("a.parquet"), dict, bool)
    writer.add(values, 3)
    writer.finish()
    assert pyarrow.parquet.read_table("a.parquet").to_pylist() == values


def test_language_tasks_predict_without_more_code():
    Path("rows.csv").write_text("prompt,answer\na,no\nbbbb,yes\ncc,no\n")
    Path("new.csv").write_text("prompt\nbbbb\na\n")
    model = save_model(folder=save_tokenizer())
    records = {"_target_": "runner.datasets.Records", "path": "rows.csv"}
    collate = {"_target_": "runner.hf.Collator", "tokenizer": model, "text": "prompt"}
    chat = {"_target_": "runner.hf.Chat", "path": "rows.csv", "tokenizer": model}
    for name, task, data, column in [
        (
            "classes",
            "Classifier",
            {"train": records, "collate": collate | {"label": "answer", "classes": ["no", "yes"]}},
            "class",
        ),
        ("joined", "CausalLM", {"train": records, "collate": collate | {"target": "answer"}}, "generated"),
        ("chat", "CausalLM", {"train": chat, "predict": chat | {"path": "new.csv", "prompts": True}}, "generated"),
    ]:
        data = {"predict": records | {"path": "new.csv"}, "batch_size": 3} | data
        config = toys.bare(
            name=name, task={"_target_": f"runner.hf.{task}", "model": model}, data=data, train={"steps": 120}
        )
        output = runner.predict(runner.fit(config, overrides=["optimizer.lr=0.01"]).run_dir, f"{name}.jsonl")
        assert [row[column] for row in json_lines(output)] == ["yes", "no"], name


def test_a_test_set_without_labels_is_found_before_training(fit_on):
    for data in (unlabelled(), Stream()):
        with pytest.raises(runner.InputError, match=r"data\.test cannot give a loss.*data\.predict"):
            fit_on(2, toys.noisy(), "train.strategy=fsdp", test=data)
        assert not json_lines("runs/run/metrics.jsonl")


def test_several_labels_get_a_score_each_and_plain_text_is_all_prompt():
    model, rows = save_model(folder=save_tokenizer()), [{"input_ids": torch.tensor([70, 71, 72])}] * 2
    config = toys.bare(
        task={"_target_": "runner.hf.Classifier", "model": model}, data={"batch_size": 2}, train={"steps": 30}
    )
    result = runner.fit(
        config, train=[row | {"labels": torch.ones(2)} for row in rows], overrides=["optimizer.lr=0.01"]
    )
    assert min(json_lines(runner.predict(result.run_dir, "a.jsonl", data=rows))[0]["scores"]) > 0.6
    task, batch = (
        runner.hf.CausalLM(model, generate={"max_new_tokens": 5}).eval(),
        {"input_ids": rows[0]["input_ids"][None]},
    )
    assert task.predict_batch(batch | {"labels": batch["input_ids"]}) == task.predict_batch(batch)


@pytest.mark.parametrize("is_exact", [False, True])
def test_a_handler_can_predict_within_a_run(is_exact):
    def predict(run):
        runner.predict(run.run_dir, "rows.jsonl", checkpoint="last", data=toys.points(16), task=toys.supervised())

    config = toys.bare(data={"batch_size": 8, "micro_batch_size": 4}, train={"steps": 2, "exact": is_exact})
    callbacks = [runner.on("after_run", predict)]
    assert runner.fit(config, task=toys.supervised(), train=toys.points(16), callbacks=callbacks).status == "finished"
    assert len(Path("rows.jsonl").read_text().splitlines()) == 16
