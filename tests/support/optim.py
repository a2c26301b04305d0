"""A task that any optimizer can train, and a plain loop for it."""

import torch
from torch import nn

import runner
from tests.support import toys

IN_ORDER = {"batch_size": 8, "shuffle": False}


def matrices():
    torch.manual_seed(0)
    return runner.tasks.Supervised(nn.Sequential(nn.Linear(5, 4, bias=False), nn.Tanh(), nn.Linear(4, 3, bias=False)))


def by_hand(task, optimizers, after_step=lambda: None, after_epoch=lambda: None, epochs=2):
    for _ in range(epochs):
        for batch in torch.utils.data.DataLoader(toys.points(24), batch_size=8):

            def closure(batch=batch):
                task.zero_grad()
                loss = task(batch)["loss"]
                loss.backward()
                return loss

            closure()
            for optimizer in optimizers:
                optimizer.step(closure if isinstance(optimizer, torch.optim.LBFGS) else None)
            after_step()
        after_epoch()
    return task.state_dict()
