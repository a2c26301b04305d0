"""The main job, as a user starts it: in bf16, compiled, with the chunked loss and accumulation."""

import pytest

import runner
from runner.tasks import losses
from tests.support.commands import ROOT, accelerate
from tests.support.runs import curve


def smaller_chunks():
    """Two chunks of the usual size take minutes for each launch on a CPU without bf16 instructions."""
    return runner.on("before_run", lambda run: losses._CHUNK_ELEMENTS.update(cpu=2**17, cuda=2**17))


def assert_compiled_runs_follow_the_eager_one(device, layouts, full_size=False):
    """Each micro-batch has more logits than one chunk of the compiled loss."""
    micro_batch = 48 if full_size else 2
    job = [
        *("--config=gpt-124m", "task.model={context: 128, width: 32, layers: 2, heads: 2}", "task.sample_bytes=0"),
        *("data.train.context=128", "data.val=null", f"data.batch_size={4 * micro_batch}", "data.workers=1"),
        *(f"data.micro_batch_size={micro_batch}", "train.steps=5", "optimizer.lr=0.02", "schedule={name: constant}"),
        "log={every_steps: 1, peak_tflops: 1, wandb: {mode: disabled}}",
        device,
    ]
    if not full_size:
        job += ["task.model.vocabulary=3144", f"callbacks=[{{_target_: {__name__}.smaller_chunks}}]"]

    def launch(name, processes, *overrides):
        flags = f"--config_file={ROOT}/launch/ddp.yaml", f"--num_processes={processes}"
        output = accelerate(*flags, ROOT / "runner/train.py", *job, f"name={name}", *overrides)
        assert "warning: " not in output
        return curve(f"runs/{name}")

    eager = launch("eager", 1, "train.compile=false")
    assert eager[-1] < eager[0] - 1
    for processes, strategy in layouts:
        compiled = launch(f"{strategy}{processes}", processes, f"train.strategy={strategy}")
        assert compiled == pytest.approx(eager, rel=2**-8), (processes, strategy)
