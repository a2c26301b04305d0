"""A task with all that could make two layouts differ, and a run that moves between layouts."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import runner
from runner.checkpoint.format import Checkpoint
from runner.distributed.gradients.exact import exchange
from tests.support import runs, toys

TRAITS = ("tied", "frozen", "unused", "branches", "dropout", "batchnorm", "twice", "attention", "fractions", "scalar")
WIDTH = 13  # no vector's length and no process count divides it


class Layer(nn.Module):
    def __init__(self, traits):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH) if "batchnorm" in traits else nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.2 if "dropout" in traits else 0.0)

    def forward(self, x):
        normed = self.norm(x.flatten(0, 1)).view_as(x)
        return x + self.dropout(self.down(functional.gelu(self.up(normed)))) * x.sigmoid()


class Mixed(runner.Task):
    """For `toys.Sentences`. The input of its layers is used outside them too, which shows the order of additions."""

    def __init__(self, traits=TRAITS):
        super().__init__()
        self.traits = set(traits)
        self.embedding = nn.Embedding(11, WIDTH)
        self.first = nn.Linear(WIDTH, WIDTH).requires_grad_("frozen" not in traits)
        self.layers = nn.ModuleList(Layer(traits) for _ in range(3))
        self.attention = nn.MultiheadAttention(WIDTH, 1, batch_first=True) if "attention" in traits else None
        self.gain = nn.Parameter(torch.ones(())) if "scalar" in traits else 1
        self.head = nn.Linear(WIDTH, 11, bias=False)
        self.spare = nn.Linear(WIDTH, 2) if "unused" in traits else None
        if "tied" in traits:
            self.head.weight = self.embedding.weight

    def forward(self, batch):
        x = start = self.first(self.embedding(batch["tokens"]))
        way = int(batch["tokens"][0, 0]) % 3 if "branches" in self.traits else None
        for index in (0, 1, 1, 2) if "twice" in self.traits else (0, 1, 2):
            if index != way:
                x = self.through(self.layers[index], x)
        if self.attention:
            x = x + self.attention(x, x, x, need_weights=False)[0]
        logits = self.head((x + start) * self.gain).transpose(1, 2)
        return {"loss": functional.cross_entropy(logits, batch["labels"]), "size": logits.detach().abs().mean()}

    def through(self, layer, x):
        if "reentrant" in self.traits and self.training:
            return checkpoint(layer, x, use_reentrant=True)
        return layer(x)

    def weight(self, batch):
        return int((batch["labels"] != -100).sum()) * (0.1 if "fractions" in self.traits else 1)


def mixed(traits=TRAITS, batch_size=11, micro_batch_size=3, **train):
    """Eight steps on `toys.Sentences`, of which samples 3 to 5 have no label."""
    config = toys.language(task={"_target_": f"{__name__}.Mixed", "traits": list(traits)})
    config["data"] |= {"batch_size": batch_size, "micro_batch_size": micro_batch_size}
    config["train"] = {"steps": 8, "clip_grad_norm": 0.5, "ema_decay": 0.7, "device": "cpu", "exact": True} | train
    return config | {"log": config["log"] | {"every_steps": 3}, "eval": {"every_steps": 4}}


def through(on, name, config, layouts, every=2, **objects):
    """Train on each layout in turn, for `every` steps. The last one ends the run. Each parameter gets a bucket."""
    for number, (processes, strategy) in enumerate(layouts, 1):
        stop = [toys.interrupt_at(number * every)] if number < len(layouts) else []

        def fit(strategy=strategy, stop=stop):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(exchange, "_LEAST_BYTES", 1)
                overrides = [f"name={name}", f"train.strategy={strategy}"]
                given = objects | {"callbacks": [*objects.get("callbacks", ()), *stop]}
                return runner.fit(config, overrides=overrides, **given).status

        assert on(processes, fit)[0] == ("interrupted" if stop else "finished")
    return Path("runs", name)


def bits(run_dir):
    """The bytes of the last checkpoint's weights, buffers, optimizer state and moving average."""
    last = Checkpoint(max(Path(run_dir).glob("checkpoints/step-*")))
    tensors = {key: last[key] for key in last if key.startswith(("model/", "optimizer/", "ema/"))}
    return {
        key: value.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        for key, value in tensors.items()
        if isinstance(value, torch.Tensor)
    }


def assert_same_bits(actual, expected):
    ours, theirs = bits(actual), bits(expected)
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if ours[key] != theirs[key]] == []
    assert runs.lines(actual) == runs.lines(expected)
