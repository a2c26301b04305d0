"""What handlers work with outlasts a resume."""

import torch
from torch.optim.swa_utils import AveragedModel

import runner
from tests.support import plain, toys
from tests.support.runs import assert_close, weights


def objects():
    task = plain.seeded(plain.Line)
    optimizer = torch.optim.SGD(task.parameters(), lr=0.1)
    average, scheduler = AveragedModel(task), torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    fixed = torch.nn.Linear(999, 99)

    def after_step(run):
        average.update_parameters(task)
        scheduler.step()
        assert fixed.training

    return task, optimizer, average, after_step


def test_a_moving_average_and_a_scheduler_that_a_handler_steps():
    for stop in (3, 5, None):
        task, optimizer, average, after_step = objects()
        callbacks = [runner.on("after_step", after_step), toys.interrupt_at(stop)]
        config = plain.config(optimizer=None, schedule=None)
        result = runner.fit(config, task=task, optimizer=optimizer, train=plain.DATA, callbacks=callbacks)

    task, optimizer, expected, after_step = objects()
    assert_close(weights(result.run_dir), plain.loop(task, optimizer=optimizer, after_step=after_step))
    assert_close(average.state_dict(), expected.state_dict())
    assert max(path.stat().st_size for path in result.run_dir.glob("checkpoints/*/*")) < 999 * 99
