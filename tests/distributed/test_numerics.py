"""torch's global switches follow the config during a run, and are the caller's again after it."""

import sys
import textwrap

from tests.support.commands import run

SCRIPT = """
    import torch, runner
    from tests.support import toys

    b = torch.backends
    switches = b, b.cuda.matmul, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul

    def readable(read):
        try:
            return read()
        except RuntimeError:
            return None

    def state():
        older = torch.get_float32_matmul_precision, lambda: b.cudnn.allow_tf32, lambda: b.cuda.matmul.allow_tf32
        return [*map(readable, older), *(each.fp32_precision for each in switches)]

    settings = [(b, "none"), (b.cudnn.conv, "ieee"), (b.cuda.matmul, "tf32"), (b, "tf32")]
    wanted = [("fp32", ["highest", False, False], "ieee"), ("tf32", ["high", True, True], "tf32")]
    for number, (switch, value) in enumerate(settings):
        switch.fp32_precision = value
        for precision, older, newer in wanted:
            before, seen = state(), []
            watch = runner.on("before_step", lambda run: seen.append(state()))
            meddle = runner.on("after_step", lambda run: setattr(b.cudnn.rnn, "fp32_precision", "ieee"))
            overrides = [f"name={precision}{number}", f"train.precision={precision}", "train.steps=1"]
            runner.fit(toys.noisy(), overrides=overrides, callbacks=[watch, meddle])
            assert seen[0][:3] == older and seen[0][4] == newer, seen
            assert (seen[0][6] == "tf32") == (precision == "tf32"), seen
            assert state() == before, (state(), before)
"""


def test_the_newer_precision_switches_may_be_set_before_and_during_a_run():
    run(sys.executable, "-c", textwrap.dedent(SCRIPT))  # a process of its own, since the switches are global
