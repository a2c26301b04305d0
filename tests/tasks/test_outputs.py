"""What a task may return."""

import pytest
from torch import nn

import runner
from tests.support import toys


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda y: None, "returned None as its loss"),
        (lambda y: y, r"a loss of shape \(4, 3\)"),
        (lambda y: {"mse": y.mean()}, r"keys \['mse'\], and no loss"),
        (lambda y: y.mean().item(), "returned a float as its loss"),
        (lambda y: y.mean().detach(), "does not depend on a trainable parameter"),
    ],
)
def test_a_task_without_a_scalar_loss_is_refused(output, message, tmp_path):
    class Wrong(nn.Linear):
        def forward(self, batch):
            return output(super().forward(batch[0]))

    with pytest.raises(runner.InputError, match=message):
        runner.fit(toys.bare(data={"batch_size": 4}, train={"steps": 1}), task=Wrong(5, 3), train=toys.points(4))
    assert not list(tmp_path.iterdir())
