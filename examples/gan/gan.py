"""A GAN: the task replaces the update with two, one for each optimizer."""

import torch
from digits import mlp
from torch import Tensor
from torch.nn.functional import softplus

import runner

NOISE = 16


class Gan(runner.Task):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.generator, self.critic = mlp(width, inputs=NOISE, outputs=64), mlp(width, outputs=1)

    def fakes(self, count: int, device: torch.device) -> Tensor:
        return self.generator(torch.randn(count, NOISE, device=device)).sigmoid()

    def critic_loss(self, batch: list[Tensor]) -> Tensor:
        real = batch[0]
        fake = self.fakes(len(real), real.device).detach()
        return softplus(-self.critic(real)).mean() + softplus(self.critic(fake)).mean()

    def generator_loss(self, batch: list[Tensor]) -> Tensor:
        return softplus(-self.critic(self.fakes(len(batch[0]), batch[0].device))).mean()

    def update(self, step: runner.Step) -> None:
        step.minimize(self.critic_loss, "critic")
        step.minimize(self.generator_loss, "generator")

    def forward(self, batch: list[Tensor]) -> Tensor:
        """For validation: how far a real digit is from the nearest of 500 generated ones."""
        return torch.cdist(batch[0], self.fakes(500, batch[0].device)).min(1).values.mean()

    def after_eval(self, run: runner.Run) -> None:
        digits = run.infer(lambda count: self.fakes(count, run.device), 8)
        run.log_image("digits", torch.cat(list(digits.view(8, 8, 8)), dim=1))
