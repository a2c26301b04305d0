"""`lockstep find-lr`."""

import re
from pathlib import Path

import runner
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.runs import written


def test_find_lr_suggests_a_rate_that_trains_well():
    config = toys.noisy(batchnorm=False)
    config["data"]["train"]["count"] = 800
    output = lockstep("find-lr", written(config), "--processes=1")
    assert not Path("runs").exists() and "<polyline" in Path("find-lr.html").read_text()
    rate = float(re.search("optimizer.lr=(.*)", output)[1])
    losses = [
        runner.fit(config, overrides=[f"optimizer.lr={rate * factor}", f"name={factor}", "train.epochs=1"]).last_loss
        for factor in (1, 0.01, 100)
    ]
    assert losses[0] < min(losses[1:])
