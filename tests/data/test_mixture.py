"""Mixtures, and a run that ends by its tokens."""

from collections import Counter
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import runner
from runner.datasets import Mixture
from tests.support import toys
from tests.support.exact import assert_same_bits, mixed, through
from tests.support.runs import curve, lines


class Reader(runner.Task):
    def __init__(self, seen):
        super().__init__()
        self.scale, self.note = torch.nn.Parameter(torch.ones(())), seen.extend

    def forward(self, batch):
        self.note(batch.tolist())
        return self.scale * batch.float().mean()


def read(lengths, weights, steps, *overrides, stop=None, batch_size=7):
    """Source n holds the numbers from 1000 n."""
    sources = {str(n): list(range(1000 * n, 1000 * n + length)) for n, length in enumerate(lengths)}
    mixture = Mixture(sources, dict(zip(sources, weights, strict=True)))
    config = toys.bare(data={"batch_size": batch_size}, train={"steps": steps}, schedule={"name": "constant"})
    task, callbacks = Reader(seen := []), [toys.interrupt_at(stop)]
    runner.fit(config, overrides=overrides, task=task, train=mixture, callbacks=callbacks)
    return seen


def assert_whole_passes(seen, lengths):
    for source, length in enumerate(lengths):
        own = [each for each in seen if each // 1000 == source]
        assert all(len(set(part := own[start : start + length])) == len(part) for start in range(0, len(own), length))


def assert_shares(seen, weights):
    for source, weight in enumerate(weights):
        ahead = [0, *accumulate((each // 1000 == source) - weight / sum(weights) for each in seen)]
        assert max(ahead) - min(ahead) < 2  # over any stretch


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 40), st.sampled_from([1, 2, 7, 0.3, 0.05, 33])), min_size=1, max_size=5))
def test_shares_hold_over_any_stretch_and_no_sample_comes_early(tmp_path_factory, sources):
    lengths, weights = zip(*sources, strict=True)
    seen = read(lengths, weights, 6, f"run_dir={tmp_path_factory.mktemp('mixture')}", batch_size=50)
    assert len(seen) == 300
    assert_shares(seen, weights)
    assert_whole_passes(seen, lengths)


def test_new_weights_must_be_accepted_and_each_source_goes_on(capsys):
    lengths = 50, 9, 30
    first = read(lengths, (5, 1, 1), 20, stop=8)
    assert "read 2 times" in capsys.readouterr().out
    with pytest.raises(runner.InputError, match=r"data\.train\.weights\.0"):
        read(lengths, (0, 3, 4), 20)
    parent = "train.resume=runs/run/checkpoints/step-00000008"
    branch = read(lengths, (1, 1, 0), 20, "name=branch", parent, "train.allow_changes=data.train")
    second = read(lengths, (0, 3, 4), 20, "train.allow_changes=data.train")
    for rest, weights in [(second, (0, 3, 4)), (branch, (1, 1, 0))]:
        assert len(first + rest) == 140
        assert_shares(rest, weights)
        assert_whole_passes(first + rest, lengths)


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ({"web": [1]}, {"wbe": 1}, "wbe has a weight.*web"),
        ({"web": [1], "code": [1]}, {"web": 1}, "code has no weight"),
        ({"web": [1]}, {"web": -1}, "0 or more"),
        ({"web": []}, None, "web is empty"),
        ({"web": iter([1])}, None, "map-style"),
    ],
)
def test_a_bad_mixture_is_refused(sources, weights, message):
    with pytest.raises(runner.InputError, match=message):
        Mixture(sources, weights)


def test_a_mixture_under_a_token_budget_has_the_same_bits_anywhere(on):
    config = mixed(["dropout"], steps=None, tokens=333) | {"schedule": {"name": "linear"}}
    config["log"]["every_steps"] = 1
    mixture = Mixture({"a": toys.Sentences(23), "b": toys.Sentences(9, seed=2)}, {"a": 2, "b": 1})
    alone = through(on, "alone", config, [(1, "ddp")], train=mixture)
    assert_same_bits(through(on, "moved", config, [(2, "ddp"), (3, "fsdp"), (2, "zero1")], train=mixture), alone)
    spent = curve(alone, "train/tokens")
    assert spent[-2] < 333 <= spent[-1]
    assert curve(alone, "train/lr") == pytest.approx([0.01 * (1 - each / 333) for each in [0, *spent[:-1]]])


def test_tokens_are_the_batches_weights():
    result = runner.fit(toys.language())
    per_epoch = int((toys.Sentences(23).labels != -100).sum())
    assert [line["train/tokens"] for line in lines(result.run_dir) if "train/tokens" in line][2::3] == [
        per_epoch * epoch for epoch in (1, 2, 3, 4)
    ]


def test_lanes_read_every_stream_once_in_a_pass():
    streams = [range(100 * number, 100 * number + 6) for number in range(6)]
    config, task = toys.bare(data={"batch_size": 4}, train={"steps": 18}), Reader(seen := [])
    runner.fit(config, task=task, train=runner.Shards(streams, lanes=2))
    every = Counter(sample for stream in streams for sample in stream)
    assert Counter(seen[:36]) == every == Counter(seen[36:])
    assert seen[:36] != seen[36:]
