"""Half-written predictions are taken up only for the same inputs, and no file of somebody else's is touched."""

import csv
import shutil
import sys
from pathlib import Path

import pytest

import runner
from runner.datasets import Records, rows
from runner.runtime import privacy
from runner.tools import predict
from runner.tools.prediction_inputs import digest_of_objects
from tests.support import toys
from tests.support.language_models import causal_lm, save_tokenizer
from tests.support.runs import json_lines

TASK = """
import runner

class Echo(runner.tasks.Supervised):
    offset = 0

    def predict_batch(self, batch):
        import echo_helper

        return {"value": [echo_helper.change(value) + self.offset for value in batch]}
"""


class Killed(BaseException):
    pass


@pytest.fixture
def run_dir(monkeypatch):
    Path("echo.py").write_text(TASK)
    Path("echo_helper.py").write_text("def change(value): return value")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(predict, "_COMMIT_SECONDS", 0)
    config = toys.noisy()
    config["task"]["_target_"] = "echo.Echo"
    yield runner.fit(config, overrides=["train.steps=1"]).run_dir
    for name in ("echo", "echo_helper"):
        sys.modules.pop(name, None)


def kill_after_some_rows(run_dir, output, **options):
    add = rows.RowWriter.add

    def add_or_die(self, new, place):
        if self.rows:
            raise Killed
        add(self, new, place)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(rows.RowWriter, "add", add_or_die)
        runner.predict(run_dir, output, **options)


def values(path):
    return [row["value"] for row in json_lines(path)]


def times(factor):
    return lambda samples: [sample * factor for sample in samples]


@pytest.mark.slow
def test_rows_are_kept_only_for_the_same_data_collate_task_and_code(run_dir, capsys):
    numbers = list(range(100))
    same = {"data": numbers, "collate": times(1)}
    one_other = [0, -1, *numbers[2:]]
    for name, change, expected in [
        ("same", {"collate": times(1)}, numbers),
        ("data", {"data": one_other}, one_other),
        ("closure", {"collate": times(2)}, list(range(0, 200, 2))),
        ("function", {"collate": lambda samples: [-sample for sample in samples]}, list(range(0, -100, -1))),
    ]:
        kill_after_some_rows(run_dir, f"{name}.jsonl", **same)
        assert values(runner.predict(run_dir, f"{name}.jsonl", **same | change)) == expected
        assert ("Going on" in capsys.readouterr().out) == (name == "same")

    task = runner.load_task(run_dir)
    task.offset = 5
    kill_after_some_rows(run_dir, "task.jsonl", task=task, **same)
    task.offset = 1
    assert values(runner.predict(run_dir, "task.jsonl", task=task, **same)) == list(range(1, 101))

    del sys.modules["echo_helper"]
    kill_after_some_rows(run_dir, "code.jsonl", **same)
    del sys.modules["echo_helper"]
    Path("echo_helper.py").write_text("def change(value): return value + 2")
    assert values(runner.predict(run_dir, "code.jsonl", **same)) == list(range(2, 102))


def test_rows_of_a_file_outlast_its_cache_but_not_an_edit(run_dir, monkeypatch, capsys):
    def lengths(samples):
        return [len(sample["text"]) for sample in samples]

    monkeypatch.setenv("LOCKSTEP_CACHE", "cache")
    Path("a.csv").write_text("text\n" + "a\n" * 40)
    kill_after_some_rows(run_dir, "a.jsonl", data=Records("a.csv"), collate=lengths)
    kill_after_some_rows(run_dir, "b.jsonl", data=Records("a.csv"), collate=lengths)
    shutil.rmtree("cache")
    assert values(runner.predict(run_dir, "a.jsonl", data=Records("a.csv"), collate=lengths)) == [1] * 40
    assert "Going on" in capsys.readouterr().out
    Path("a.csv").write_text("text\n" + "aa\n" * 40)
    assert values(runner.predict(run_dir, "b.jsonl", data=Records("a.csv"), collate=lengths)) == [2] * 40


def test_hugging_face_objects_count_by_their_settings():
    task = causal_lm()
    collate = runner.hf.Collator(save_tokenizer())
    before = digest_of_objects([task, collate])
    collate.tokenizer("a", truncation=True, max_length=4)
    task.model.generation_config._original_object_hash = 0  # as in another process
    assert digest_of_objects([task, collate]) == before
    collate.tokenizer.add_tokens(["word"])
    assert digest_of_objects([task, collate]) != before


@pytest.mark.parametrize("output", ["a.jsonl", "a.csv"])
def test_a_kill_at_the_very_end_leaves_nothing_in_the_way(run_dir, output):
    def die(*arguments, **options):
        raise Killed

    options = {"data": [1, 2, 3], "collate": list}
    for owner, name in [(Path, "rename"), (shutil, "rmtree")]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
            patch.setattr(owner, name, die)
            runner.predict(run_dir, output, **options)
    with pytest.raises(runner.InputError, match="is there already"):
        runner.predict(run_dir, output, data=[4], collate=list)
    runner.predict(run_dir, output, **options)
    assert [character for character in Path(output).read_text() if character.isdigit()] == ["1", "2", "3"]
    assert not list(Path().glob(".*"))


def test_a_file_that_appears_meanwhile_is_kept_and_so_are_the_rows():
    writer = rows.RowWriter(Path("a.jsonl"), lambda: "key", bool)
    writer.add([{"value": 1}], 1)
    Path("a.jsonl").write_text("mine")
    with pytest.raises(runner.InputError, match="has appeared meanwhile"):
        writer.finish()
    writer.close()
    assert Path("a.jsonl").rename("mine.txt").read_text() == "mine"
    rows.RowWriter(Path("a.jsonl"), lambda: "key", bool).finish()
    assert values("a.jsonl") == [1]
    Path("b.jsonl").symlink_to("nowhere")
    with pytest.raises(runner.InputError, match="is there already"):
        rows.check_output(Path("b.jsonl"))


def test_predictions_are_as_private_as_their_data(run_dir, monkeypatch):
    monkeypatch.setattr(privacy, "_is_readable", lambda path, group: path.name != "a.jsonl")
    Path("a.jsonl").write_text("1\n")
    assert runner.predict(run_dir, "a.csv", data=Records("a.jsonl"), collate=list).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("delimiter", ",;\t")
def test_text_stays_text_with_any_separator(delimiter):
    texts = ["=1", " @a", "a;=1+1", "a\t+1", "a\n=1", 'a;"=1', "a,=1", ["a;=1"], "a - b; c"]
    writer = rows.RowWriter(Path("a.csv"), dict, bool)
    writer.add([{"first": text, "number": -1.5, "a;=b": text} for text in texts], len(texts))
    writer.finish()
    with Path("a.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.reader(file, delimiter=delimiter))
    assert {cell for row in table for cell in row if cell.lstrip().startswith(tuple("=+-@"))} <= {"-1.5"}
    if delimiter == ",":
        assert table[-1] == ["a - b; c", "-1.5", "a - b; c"]
