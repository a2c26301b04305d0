"""What a handler works with outlasts a resume, however the handler gets at it."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

import runner
from tests.support import toys


class Average:
    def __init__(self):
        self.value = torch.zeros(())

    def update(self, run):
        self.value = 0.9 * self.value + 0.1 * next(run.task.parameters()).detach().sum()

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Script:
    def __init__(self, average):
        self.average = average

    def after_step(self, run):
        self.average.update(run)


def through_a_helper(average):
    helpers = SimpleNamespace(update=lambda run: average.update(run))
    return lambda run: helpers.update(run)


def through_a_list(average):
    averages = [average]
    return lambda run: averages[0].update(run)


WAYS = {
    "closure": lambda average: lambda run: average.update(run),
    "its method": lambda average: average.update,
    "partial": lambda average: partial(Average.update, average),
    "another object's method": lambda average: Script(average).after_step,
    "helper": through_a_helper,
    "list": through_a_list,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_handlers_moving_average_outlasts_a_resume(way):
    def fit(name, stop):
        average = Average()
        callbacks = [runner.on("after_step", WAYS[way](average)), toys.interrupt_at(stop)]
        runner.fit(toys.noisy(), overrides=[f"name={name}", "train.steps=6"], callbacks=callbacks)
        return average.value

    straight = fit("straight", stop=99)
    assert fit("resumed", stop=3) != straight
    assert fit("resumed", stop=99) == straight
