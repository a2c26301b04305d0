"""Takes somebody else's model, data or optimizer through one process, two and a resume, beside a plain torch loop."""

import contextlib
import dataclasses
from collections.abc import Callable

import pytest
import torch

import runner
from runner.data.nested import copied
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, weights

STEPS, BATCH, MICRO_BATCH = 5, 8, 4


class Loss(runner.Task):
    """A model, and a function of it and a batch."""

    def __init__(self, model, loss):
        super().__init__()
        self.model, self._loss = model, loss

    def forward(self, batch):
        return self._loss(self.model, batch)


@dataclasses.dataclass
class Case:
    """Each part is made anew in every process and launch, as it is in a real one."""

    task: Callable
    data: Callable
    collate: Callable | None = None
    optimizer: Callable = lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9)
    strategy: str = "ddp"  # of the two processes
    overrides: tuple = (f"data.batch_size={BATCH}", f"data.micro_batch_size={MICRO_BATCH}")
    count: Callable | None = None  # what a micro-batch's loss is a mean over, unless all have the same size
    refused: tuple[str, str] | None = None  # why two processes cannot give one's result, and the override to accept it
    inexact: str | None = None  # why train.exact is refused

    def fit(self, name, *overrides, stop=99, seen=None):
        torch.manual_seed(0)
        task = self.task()
        callbacks = [toys.interrupt_at(stop)]
        if seen is not None:
            callbacks.append(runner.on("before_step", lambda run: seen.append(copied(run.batch))))
        config = toys.bare(name=name, train={"steps": STEPS}, schedule={"name": "constant"})
        given = {"train": self.data(), "collate": self.collate, "optimizer": self.optimizer(task.parameters())}
        runner.fit(config, overrides=[*self.overrides, *overrides], task=task, callbacks=callbacks, **given)

    def plainly(self, steps):
        """The weights after a plain loop over these steps' micro-batches."""
        torch.manual_seed(0)
        task = self.task()
        optimizer = self.optimizer(task.parameters())
        getattr(optimizer, "train", lambda: None)()
        count = self.count or getattr(task, "weight", lambda batch: 1)
        for micro_batches in steps:
            optimizer.zero_grad()
            total = sum(map(count, micro_batches))
            for micro_batch in micro_batches:
                share, output = count(micro_batch) / total, task(micro_batch)
                ((output["loss"] if isinstance(output, dict) else output) * share).backward()
            optimizer.step()
        getattr(optimizer, "eval", lambda: None)()
        return task.state_dict()

    def check(self, on, capsys):
        """Returns the micro-batches that one process trained on."""
        self.fit("one", seen=(seen := []))
        expected = self.plainly(copied(seen))
        assert_close(weights("runs/one"), expected)
        torch.manual_seed(0)
        assert any((each - expected[name]).abs().max() > 1e-4 for name, each in self.task().named_parameters())

        strategy = f"train.strategy={self.strategy}"
        if self.refused:
            reason, acceptance = self.refused
            with pytest.raises(runner.InputError, match=reason):
                on(2, lambda: self.fit("refused", strategy))
            self.overrides = (*self.overrides, acceptance)
        on(2, lambda: self.fit("two", strategy))
        for stop in (2, 99):
            on(2, lambda stop=stop: self.fit("resumed", strategy, stop=stop))
        assert_same_run("runs/resumed", "runs/two")
        assert "warning:" not in "".join(capsys.readouterr())
        if not self.refused:
            assert_close(weights("runs/two"), expected)
        self.fit("exact", "train.exact=true")
        with pytest.raises(runner.InputError, match=self.inexact) if self.inexact else contextlib.nullcontext():
            for each, stop in ((strategy.replace("zero3", "fsdp"), 2), ("train.strategy=ddp", 99)):
                on(2, lambda each=each, stop=stop: self.fit("moved", "train.exact=true", each, stop=stop))
            assert_same_run("runs/moved", "runs/exact")
        return seen
