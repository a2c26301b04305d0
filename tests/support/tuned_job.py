"""The main job, as a user starts it: in bf16, compiled, with the chunked loss and accumulation."""

import shutil

import pytest
import torch

import runner
from runner.tasks import losses
from tests.support.commands import ROOT, accelerate
from tests.support.runs import curve

# Each micro-batch has more logits than one chunk of the compiled loss.
MICRO_BATCH = 48 if torch.cuda.is_available() else 2
JOB = [
    *("--config=gpt-124m", "task.model={context: 128, width: 32, layers: 2, heads: 2}", "task.sample_bytes=0"),
    *("data.train.context=128", "data.val=null", f"data.batch_size={4 * MICRO_BATCH}", "data.workers=1"),
    *(f"data.micro_batch_size={MICRO_BATCH}", "train.steps=5", "optimizer.lr=0.02", "schedule={name: constant}"),
    *(
        "log={every_steps: 1, peak_tflops: 1, wandb: {mode: disabled}}",
        f"callbacks=[{{_target_: {__name__}.smaller_cpu_chunks}}]",
    ),
]


def smaller_cpu_chunks():
    """Two chunks of the usual size take minutes for each launch on a CPU without bf16 instructions."""
    return runner.on("before_run", lambda run: losses._CHUNK_ELEMENTS.update(cpu=2**21))


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_it_follows_the_eager_run_on_one_process_and_on_two(device):
    def launch(name, processes, *overrides):
        flags = f"--config_file={ROOT}/launch/ddp.yaml", f"--num_processes={processes}"
        output = accelerate(*flags, ROOT / "runner/train.py", *JOB, device, f"name={name}", *overrides)
        assert "warning: " not in output
        return curve(f"runs/{name}")

    eager = launch("eager", 1, "train.compile=false")
    assert eager[-1] < eager[0] - 1
    for processes, strategy in [(1, "ddp"), (2, "ddp"), (2, "fsdp")]:
        compiled = launch(f"{strategy}{processes}", processes, f"train.strategy={strategy}")
        assert compiled == pytest.approx(eager, rel=2**-8), (processes, strategy)
