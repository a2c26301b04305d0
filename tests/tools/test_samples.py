"""`lockstep replay --samples`."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import Subset

import runner
from runner.datasets import Records, Text, text
from runner.tools.samples import list_samples
from tests.support import toys


def odd_records():
    return Subset(Records("records"), range(1, 20, 2))


class Mean(runner.Task):
    def __init__(self):
        super().__init__()
        self.mean = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return (batch["number"] - self.mean).square().mean()


def test_the_samples_are_those_that_the_step_had_by_file_and_line(monkeypatch):
    Path("records").mkdir()
    for name, first in (("a", 0), ("b", 10)):
        Path(f"records/{name}.jsonl").write_text("".join(f'\n{{"number": {first + each}}}\n' for each in range(10)))
    data = {"train": {"_target_": f"{__name__}.odd_records"}, "batch_size": 4, "micro_batch_size": 2}
    config = toys.bare(task={"_target_": f"{__name__}.Mean"}, data=data, train={"steps": 8})
    seen = []
    noting = runner.on("before_step", lambda run: seen.append([int(n) for each in run.batch for n in each["number"]]))
    run = runner.fit(config, overrides=["checkpoint.every_steps=4"], callbacks=[noting]).run_dir
    monkeypatch.setattr(Mean, "__init__", None)
    for step, numbers in enumerate(seen, 1):
        rows = [line.split() for line in list_samples(run, step, []).splitlines()[2:]]
        assert [2 * int(index) + 1 for _, index, _ in rows] == numbers
        places = [source.rpartition(":") for _, _, source in rows]
        assert [
            json.loads(Path(file).read_text().split("\n")[int(n) - 1])["number"] for file, _, n in places
        ] == numbers
    with pytest.raises(runner.InputError, match="has 8 steps"):
        list_samples(run, 9, [])


def test_a_window_of_text_is_traced_to_the_line_in_which_it_begins(monkeypatch):
    monkeypatch.setattr(text, "_CHUNK", 20)
    Path("a.txt").write_text("".join(f"{letter * 5}\n" for letter in "abcdefghij"))
    Path("b.jsonl").write_text("".join(f'{{"text": "{letter * 9}"}}\n' for letter in "klmnop"))
    windows, checked = Text(["a.txt", "b.jsonl"], 5), 0
    for index in range(len(windows)):
        if (letter := chr(windows[index]["input_ids"][0])).isalpha():
            file, _, line = windows.source_of(index).rpartition(":")
            assert letter * 5 in Path(file).read_text().splitlines()[int(line) - 1]
            checked += 1
    assert checked > 20
