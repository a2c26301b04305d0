"""Small tasks, datasets and configs, and the plain torch loop that runs are compared with."""

import os
import random
import signal
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset, default_collate

import runner

HERE = __name__


class Sentences(Dataset):
    """Labels are masked unevenly, and entirely in samples 3 to 5: the second micro-batch of `language()`."""

    def __init__(self, count, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.tokens = torch.randint(11, (count, 7), generator=generator)
        self.labels = self.tokens[:, 1:].clone()
        self.labels[:, 1:][torch.rand(count, 5, generator=generator) < 0.4] = -100
        self.labels[3:6] = -100

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"tokens": self.tokens[index, :-1], "labels": self.labels[index]}


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.linear, self.dropout = nn.LayerNorm(width), nn.Linear(width, width), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.linear(self.norm(x)).tanh())


class Language(runner.Task):
    """Tied and frozen weights, sizes that no process count divides, and a loss weighted by tokens."""

    def __init__(self, width=7, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(11, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.blocks = nn.Sequential(Block(width, dropout), Block(width, dropout))
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, batch):
        logits = self.head(self.blocks(self.frozen(self.embedding(batch["tokens"])))).transpose(1, 2)
        correct = (logits.argmax(1) == batch["labels"]).sum() / self.weight(batch)
        return {"loss": functional.cross_entropy(logits, batch["labels"]), "accuracy": correct}

    def weight(self, batch):
        return (batch["labels"] != -100).sum()


class Consuming(Language):
    """Uses its batch up, as `batch.pop("labels")` and `x.div_(255)` do."""

    def forward(self, batch):
        whole = {"tokens": batch["tokens"].clone(), "labels": batch["labels"].clone()}
        batch["tokens"].zero_()
        batch.pop("labels")
        return super().forward(whole)


def language(**changes):
    """23 samples in batches of 11: micro-batches of 3, 3, 3 and 2, and a last batch of one sample."""
    return {
        "task": {"_target_": f"{HERE}.Language"},
        "data": {
            "train": {"_target_": f"{HERE}.Sentences", "count": 23},
            "val": {"_target_": f"{HERE}.Sentences", "count": 13, "seed": 1},
            **{"batch_size": 11, "micro_batch_size": 3, "shuffle": False},
        },
        "train": {"epochs": 4, "clip_grad_norm": 1.0, "device": "cpu"},
        "optimizer": {"lr": 0.01, "weight_decay": 0.1, "no_decay": ["bias", "norm"]},
        "log": {"every_steps": 1, "wandb": {"mode": "disabled"}},
    } | changes


def plain_language(epochs=4, after_step=lambda task: None):
    """What `language()` describes, by hand. Returns the task, and each step's loss, rate and gradient norm."""
    torch.manual_seed(0)
    task, data = Language(), Sentences(23)
    named = [(name, parameter) for name, parameter in task.named_parameters() if parameter.requires_grad]
    spared = [parameter for name, parameter in named if "bias" in name or "norm" in name]
    decayed = [parameter for name, parameter in named if not ("bias" in name or "norm" in name)]
    optimizer = torch.optim.AdamW([{"params": decayed}, {"params": spared, "weight_decay": 0}], weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=3 * epochs)
    steps = []
    for _ in range(epochs):
        for batch in torch.utils.data.DataLoader(data, batch_size=11):
            optimizer.zero_grad()
            loss = task(batch)["loss"]
            loss.backward()
            norm = nn.utils.clip_grad_norm_(task.parameters(), 1.0)
            steps.append((loss.item(), schedule.get_last_lr()[0], norm.item()))
            optimizer.step()
            schedule.step()
            after_step(task)
    return task, steps


def whole(dataset):
    return default_collate([dataset[index] for index in range(len(dataset))])


def points(count, seed=0):
    x = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0))


class Augmented(Dataset):
    """Draws from all three generators."""

    def __init__(self, count, seed=0):
        self.x, self.y = points(count, seed).tensors

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * (torch.randn(5) + np.random.rand() + random.random()), self.y[index]


def net(dropout=0.0, batchnorm=False):
    # No bias before BatchNorm: its gradient would be round-off, which Adam scales up to a whole step.
    first = [nn.Linear(5, 9, bias=False), nn.BatchNorm1d(9)] if batchnorm else [nn.Linear(5, 9)]
    return nn.Sequential(*first, nn.Tanh(), nn.Dropout(dropout), nn.Linear(9, 3))


def noisy(batchnorm=True, **changes):
    """Shuffling, augmentation and dropout: 12 steps in 3 epochs."""
    model = {"_target_": f"{HERE}.net", "dropout": 0.3, "batchnorm": batchnorm}
    return {
        "task": {"_target_": "runner.tasks.Supervised", "model": model, "metrics": ["accuracy"]},
        "data": {
            "train": {"_target_": f"{HERE}.Augmented", "count": 55},
            "val": {"_target_": f"{HERE}.Augmented", "count": 37, "seed": 1},
            **{"batch_size": 16, "micro_batch_size": 4},
        },
        "train": {"epochs": 3, "clip_grad_norm": 0.5, "device": "cpu"},
        "optimizer": {"lr": 0.02},
        "log": {"every_steps": 3, "wandb": {"mode": "disabled"}},
    } | changes


def bare(**sections):
    """A config for objects that are handed to `fit`."""
    defaults = {"data": {}, "train": {"device": "cpu"}, "log": {"every_steps": 1, "wandb": {"mode": "disabled"}}}
    return sections | {name: values | sections.get(name, {}) for name, values in defaults.items()}


def supervised(**options):
    torch.manual_seed(0)
    return runner.tasks.Supervised(net(**options))


def interrupt_at(step, event="after_step"):
    """Only the last process asks, so that rank zero must be told."""
    last = lambda run: run.rank == int(os.environ.get("WORLD_SIZE", "1")) - 1  # noqa: E731
    return runner.on(event, runner.Run.interrupt, when=lambda run, _: run.step == step and last(run))


class Fault(runner.Callback):
    """For runs in other processes: slows every step, and raises or hangs at one."""

    def __init__(self, seconds=0.0, step=None, rank=0, kind="raise", until=None):
        self.seconds, self.step, self.rank, self.kind, self.until = seconds, step, rank, kind, until

    def before_step(self, run):
        if not (self.until and (run.run_dir / self.until).exists()):
            time.sleep(self.seconds)
        if (run.step, run.rank) == (self.step, self.rank):
            if self.kind == "tear":  # so that the step cannot be saved
                next(run.task.parameters()).data.add_(1)
            if self.kind in ("raise", "tear"):
                raise ZeroDivisionError("the user's own bug")
            if not (run.run_dir / "hangs").exists():
                time.sleep(3600)


def fault(**arguments):
    return [{"_target_": f"{HERE}.Fault", **arguments}]


def kill_at(step, event="after_step"):
    return runner.on(event, lambda run: os.kill(os.getpid(), signal.SIGKILL), when=lambda run, _: run.step == step)


def scored(**changes):
    """`noisy`, with a checkpoint and a score at every other step. The best is step 4, and the next best is step 8."""
    sections = {
        "eval": {"every_steps": 2, "monitor": "score", "mode": "min"},
        "checkpoint": {"every_steps": 2, "keep": 2},
    }
    log = {"every_steps": 1, "wandb": {"mode": "disabled"}}
    return noisy(**sections | {"log": log, "callbacks": [{"_target_": f"{HERE}.Scores"}]} | changes)


class Scores(runner.Callback):
    def after_eval(self, run):
        run.log({"score": {2: 5, 4: 1, 6: 6, 8: 2, 10: 8, 12: 9}[run.step]})
