"""Labels as people write them give the clean file's, and a bad record is named before the first step."""

from pathlib import Path

import pytest
from torch.utils.data import ConcatDataset, DataLoader, Subset

import runner
from runner.config.load import load_config
from runner.datasets import Records
from runner.hf import Chat, Collator
from runner.hf.labels import label_of
from runner.hf.pairing import check_records
from runner.tools.prepare import prepare
from tests.support import toys
from tests.support.language_models import save_model, save_tokenizer
from tests.support.runs import json_lines, written


@pytest.mark.parametrize(
    ("values", "classes", "outputs", "expected"),
    [
        ([" 2", "2.0", 2, 2.0, "2\xa0"], [1, 2, 3], None, 1),
        ([" 2", "2.0", 2], ["1", "2", "3"], 3, 1),
        (["good ", 1, "1.0", True, "TRUE"], ["bad", "good"], 2, 1),
        ([True, "True", "true "], ["true", "false"], 2, 0),
        (["1", "1.0", 1.0, True, "true"], [], 2, 1),
        (["3", 3, " 3.0"], [], 1, 3.0),
        (["0.5", 0.5], [], None, 0.5),
        (["-100"], [1, 2], 2, -100),
    ],
)
def test_a_label_has_many_spellings(values, classes, outputs, expected):
    for value in values:
        assert repr(label_of(value, classes, outputs)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "classes", "outputs"),
    [(0, [1, 2, 3], 3), ("Good", ["bad", "good"], 2), (2, [], 2), ("0.5", [], 2), ("nan", [], 1), ("1,5", [], 1)],
)
def test_a_label_that_is_no_class_is_refused(value, classes, outputs):
    with pytest.raises(runner.InputError, match="the label"):
        label_of(value, classes, outputs)


def test_a_classifier_learns_the_same_from_each_spelling_and_stops_early_at_a_bad_one():
    model = save_model(folder=save_tokenizer())

    def config(name, yes, no):
        Path(f"{name}.csv").write_text("text,label\n" + f"a,{yes}\nb,0\n" * 3 + f"b,{no}\n")
        data = {
            "train": {"_target_": "runner.datasets.Records", "path": f"{name}.csv"},
            "collate": {"_target_": "runner.hf.Collator", "tokenizer": model, "label": "label"},
            "batch_size": 2,
            "shuffle": False,
        }
        return toys.bare(
            name=name, task={"_target_": "runner.hf.Classifier", "model": model}, data=data, train={"steps": 4}
        )

    assert runner.fit(config("loose", "1.0", " false")).fingerprint == runner.fit(config("clean", 1, 0)).fingerprint
    with pytest.raises(runner.InputError, match=r"third\.csv:8: the label '2' is no class"):
        runner.fit(config("third", 1, 2))
    assert not json_lines("runs/third/metrics.jsonl")
    with pytest.raises(runner.InputError, match=r"gap\.csv:8: the field label is empty"):
        prepare(load_config(written(config("gap", 1, ""))), 0)


def test_only_the_records_that_are_used_are_checked():
    class Mended(Records):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"label": 0}

    Path("a.csv").write_text("text,label\na,1\nb,?\n")
    collate = Collator(save_tokenizer(), label="label")
    records = Records("a.csv")
    twice = ConcatDataset([records, records])
    for data in (Subset(twice, [0, 2]), Mended("a.csv"), DataLoader(records, sampler=[0], collate_fn=collate)):
        check_records(data, collate)
    for data in (records, twice, Subset(twice, [3]), DataLoader(records, collate_fn=collate)):
        with pytest.raises(runner.InputError, match=r"a\.csv:3: the label '\?' is not a number"):
            check_records(data, collate)


def test_a_chat_needs_its_cells_and_a_weight_that_is_a_number():
    Path("a.csv").write_text("instruction,input,output\na,,b\nc,d,\n")
    with pytest.raises(runner.InputError, match=r"a\.csv:3: the field output is empty"):
        Chat("a.csv", save_tokenizer())
    assert len(Chat("a.csv", "tokenizer", prompts=True)) == 2
    Path("a.jsonl").write_text('[{"role": "user ", "content": "a"}, {"role": "gpt", "content": "b", "weight": "0"}]')
    with pytest.raises(runner.InputError, match=r"a\.jsonl:1: .* has the weight '0'"):
        Chat("a.jsonl", "tokenizer")
