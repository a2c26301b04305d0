"""A resume says what changed under the run."""

import logging
import random
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset

import runner
from runner.datasets import Records, Text
from runner.setup.content import content_digest
from tests.support import toys
from tests.support.toys import interrupt_at


def test_changed_code_versions_and_threads_are_named_once(capsys, monkeypatch):
    def launch(stop):
        sys.modules.pop("edited", None)
        config = toys.language(task={"_target_": "edited.Language"})
        runner.fit(config, train=toys.Sentences(23), callbacks=[interrupt_at(stop)])
        return capsys.readouterr().err

    Path("edited.py").write_text("from tests.support.toys import Language\n")
    assert launch(2) == launch(4) == ""
    Path("edited.py").write_text("from tests.support.toys import Language\nFIXED = True\n")
    monkeypatch.setattr(torch, "__version__", "9.9.0")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    warnings = launch(6)
    for named in ("in edited.", "to 9.9.0", "the thread count from 1 to 7"):
        assert named in warnings
    assert launch(8) == ""


def test_another_length_is_said_to_reorder_the_epoch(capsys):
    runner.fit(toys.noisy(), callbacks=[interrupt_at(2)])
    runner.fit(toys.noisy(), overrides=["data.train.count=60", "train.allow_changes=data.train"])
    assert "the rest of this data epoch is shuffled anew" in capsys.readouterr().err


class Holder:
    def __init__(self, held):
        self.held, self.reads, self.rng, self.itself = held, random.random(), np.random.default_rng(), self

    def __getitem__(self, index):
        raise AssertionError("no sample may be read")


def in_file(folder, name, text):
    (path := Path(folder, name)).parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path.absolute()


def mapped(folder, n):
    np.save(in_file(folder, "x.npy", ""), np.full((3000, 70), n, np.float32))
    return np.load(f"{folder}/x.npy", mmap_mode="r")


KINDS = {
    "tensors": lambda _, n: TensorDataset(torch.full((9, 300, 300), n, dtype=torch.bfloat16), torch.zeros(9)),
    "a loader": lambda _, n: DataLoader(ConcatDataset([toys.points(4), toys.points(4, n)]), 2, shuffle=True),
    "a loader's fold": lambda _, n: DataLoader(toys.points(4), sampler=SubsetRandomSampler([0, n])),
    "a list of dicts": lambda _, n: [{"text": f"sample {index * n}"} for index in range(10_000)],
    "a frame": lambda _, n: Holder(pandas.DataFrame({"a": [n, 2], "b": ["x", "y"]})),
    "a mapped array": lambda folder, n: Holder(mapped(folder, n)),
    "a list of files": lambda folder, n: Holder([(str(in_file(folder, f"{i}.png", "x" * n)), i) for i in range(3)]),
    "text": lambda folder, n: Text(in_file(folder, "t.txt", f"hello {n} " * 99), 9),
    "json lines": lambda folder, n: Records(in_file(folder, "t.jsonl", f'{{"a": {n}}}\n')),
    "a datasets table": lambda _, n: __import__("datasets").Dataset.from_dict({"a": [n, 2]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_content_digest_follows_the_content_and_not_its_place(kind):
    here, there, other = (content_digest(KINDS[kind](folder, n)) for folder, n in (("a", 1), ("b", 1), ("c", 3)))
    assert here == there != other


def test_a_stream_is_not_used_up_and_odd_tensors_do_no_harm():
    stream = iter(range(3))
    odd = [torch.eye(2).to_sparse(), torch.empty(0, 3), torch.empty(2, device="meta"), np.array(None), {1: 2, "a": 3}]
    assert content_digest(Holder([stream, *odd, torch.tensor(True), torch.ones(4, 2)[:1, 0]]))
    assert list(stream) == [0, 1, 2]


def test_a_content_digest_does_not_follow_the_process_count_or_what_is_imported():
    data = toys.points(8)
    assert content_digest(DataLoader(data, sampler=DistributedSampler(data, 2, 0))) == content_digest(DataLoader(data))
    before = content_digest(Holder(logging.getLogger("data")))
    logging.getLogger("another library")
    assert content_digest(Holder(logging.getLogger("data"))) == before
