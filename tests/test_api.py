"""`runner.fit` in a script, under a launcher and in a notebook."""

import sys
from pathlib import Path

import pytest
import torch
from jupyter_client import KernelManager

import runner
from tests.support import toys
from tests.support.commands import run
from tests.support.runs import assert_close, history, summary, weights


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nproc-per-node=2 --standalone --local-addr=127.0.0.1",
        "accelerate launch --multi_gpu --num_processes=2 --main_process_port=0",
    ],
)
def test_fit_works_in_a_launched_script(launcher):
    Path("script.py").write_text("import runner\nfrom tests.support import toys\nrunner.fit(toys.language())\n")
    run(*launcher.split(), "script.py")
    assert history("runs/run", "start")[0]["processes"] == 2
    assert_close(weights("runs/run"), toys.plain_language()[0].state_dict())


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """A real kernel, and a function that runs a cell in it and returns what that printed."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    kernel = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    kernel.start_kernel()
    client = kernel.blocking_client()
    client.start_channels()
    client.wait_for_ready(120)

    def cell(code, interrupt_at=None):
        printed = []

        def listen(message):
            printed.append(text := message["content"].get("text", ""))
            if interrupt_at and interrupt_at in text:
                kernel.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=listen, timeout=200)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return "".join(printed)

    yield cell
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


def test_in_a_notebook_the_stop_button_saves_and_the_same_cell_continues(notebook):
    notebook(
        "import time, runner\nfrom tests.support import toys\n"
        "class Mine(toys.Language):\n    pass\n"
        "config = toys.language(task={'_target_': '__main__.Mine'})\n"
        "def dawdle(run):\n    print('press now', flush=True)\n    time.sleep(3)\n"
    )
    assert "Finished at step 5" in notebook("runner.fit(config, debug=True)")
    fit = "print(runner.fit(config, overrides=['data.workers=1'], callbacks=[runner.on('after_step', dawdle, once=4)]))"
    assert "status='interrupted', step=4" in notebook(fit, interrupt_at="press now")
    assert "status='finished', step=12" in notebook(fit)
    assert "Mine" in notebook("print(runner.load_task('runs/run'))")
    assert_close(weights("runs/run"), toys.plain_language()[0].state_dict())
    stoppable = "try:\n    dawdle(None)\nexcept KeyboardInterrupt:\n    print('the button works as before')"
    assert "as before" in notebook(stoppable, interrupt_at="press now")


def test_a_runs_own_config_works_from_anywhere(monkeypatch, tmp_path):
    Path("own_data.py").write_text(
        "import torch\ndef read(path):\n    return torch.utils.data.TensorDataset(*torch.load(path))\n"
    )
    torch.save(toys.points(20).tensors, "points.pt")
    runner.fit(
        toys.noisy(),
        overrides=["data.train={_target_: own_data.read, path: points.pt}"],
        callbacks=[toys.interrupt_at(1)],
    )
    del sys.modules["own_data"]
    monkeypatch.chdir("runs")
    assert (runner.fit("run/config.yaml").run_dir, summary("run")["restarts"]) == (tmp_path / "runs/run", 1)


def test_fit_under_zero_does_not_leave_its_caller_looking_launched():
    script = (
        "import os, accelerate, runner\nfrom tests.support import toys\n"
        "runner.fit(toys.noisy(), overrides=['train.strategy=zero3', 'train.deepspeed={steps_per_print: 9}'])\n"
        "print(os.getenv('LOCAL_RANK'), os.getenv('DS_ACCELERATOR'), accelerate.PartialState(cpu=True).use_distributed)"
    )
    assert "None None False" in run(sys.executable, "-c", script)


def test_without_deepspeed_only_zero_is_missing():
    script = (
        "import sys, runner\nfrom tests.support import toys\n"
        "sys.modules.update(dict.fromkeys(['deepspeed', 'transformers', 'wandb', 'torchmetrics', 'accelerate']))\n"
        "runner.fit(toys.noisy())\n"
        "for overrides in (['train.strategy=zero2'], ['task={_target_: runner.hf.CausalLM, model: x}']):\n"
        "    try: runner.fit(toys.noisy(name='other'), overrides=overrides)\n"
        "    except runner.InputError as error: print(error)\n"
    )
    output = run(sys.executable, "-c", script)
    assert "Finished" in output and "pip install 'deepspeed" in output and "pip install '.[hf]'" in output
