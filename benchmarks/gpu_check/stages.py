"""The stages, most valuable first. Each runs as `python -m benchmarks.gpu_check.stages NAME`, in a scratch folder.

A stage yields its figures as it gets them, so those are kept if it fails or runs out of time later.
"""

import json
import os
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from benchmarks import harness
from benchmarks.harness import DEVICE
from runner.runtime.run_folder import read_lines, read_object, write_atomically
from runner.trainer.metrics.flops import peak_flops

ROOT = Path(__file__).resolve().parents[2]
GPUS = torch.cuda.device_count()
Figures = Iterator[tuple[str, Any]]

_SMALL_GPT = [
    *("task.model={context: 32, width: 32, layers: 2, heads: 2}", "data.train.context=32"),
    *("data.batch_size=8", "data.micro_batch_size=4", "data.workers=1"),
]
GPT = ["train.steps=15", "schedule.pct_start=0.3", *([] if GPUS else _SMALL_GPT)]  # overrides of gpt-124m
_PEAK = peak_flops(DEVICE, "bf16")
_NOMINAL_TFLOPS = 1.0  # so that the FLOPs are counted on a device whose peak is not known


def tests() -> Figures:
    """tests/gpu: over NCCL on several GPUs, over gloo on a single one, and with none on two simulated ones."""
    # The main job compiles for as long as all the other tests take, so it begins first.
    files = sorted((ROOT / "tests/gpu").glob("test_*.py"), key=lambda path: path.stem != "test_main_job")
    command = [sys.executable, "-m", "pytest", *map(str, files), "--junitxml=tests.xml", "--durations=10"]
    command.append("--maxschedchunk=1")
    options = ["-p", "no:cacheprovider", "-v", f"--numprocesses={0 if GPUS > 1 else min(4, os.cpu_count() or 1)}"]
    environment = dict(os.environ)
    if not GPUS:
        environment["SIMULATED_GPUS"] = "2"
        environment["PYTHONPATH"] += f"{os.pathsep}{ROOT}/tests/support/simulated_gpu/autoload"
    code = subprocess.call([*command, *options], env=environment)
    cases = list(ElementTree.parse("tests.xml").iter("testcase"))
    failed = [case.get("name") for case in cases if any(each.tag in ("failure", "error") for each in case)]
    skipped = Counter(each.get("message") for case in cases for each in case.iter("skipped"))
    yield "tests", {"passed": len(cases) - len(failed) - skipped.total(), "failed": failed, "skipped": skipped}
    if code:
        raise SystemExit(code)


def gpt() -> Figures:
    """gpt-124m on one device, beside a hand-tuned compiled loop and two other trainers, each in a new process."""
    ours = _train("gpt", 1, "--config=gpt-124m", "task.sample_bytes=0", *GPT)
    yield "Lockstep", ours
    failed = []
    for name in ("Hand-tuned loop", "Lightning", "HF Trainer"):
        if subprocess.call([sys.executable, "-m", "benchmarks.gpu_check.rival", name]):
            failed.append(name)
            continue
        theirs = json.loads(Path("rival.json").read_text())
        ratio = theirs["tokens_per_second"] / ours["tokens_per_second"]
        yield name, theirs | {"mfu": ours["mfu"] and ours["mfu"] * ratio, "lockstep_time_over_its": ratio}
    if GPUS > 1:
        yield f"Lockstep on {GPUS} GPUs", _train("all", GPUS, "--config=gpt-124m", "task.sample_bytes=0", *GPT)
    if failed:
        raise SystemExit(f"{' and '.join(failed)} failed.")


def exact() -> Figures:
    """gpt-124m, eager, under train.exact: what that costs, and whether three layouts end on one fingerprint.

    Two processes share a single GPU over gloo, which shows their bits and says nothing of their speed.
    """
    common = "--config=gpt-124m", "task.sample_bytes=0", *GPT, "train.compile=false"
    common += ("data.batch_size=64", "data.micro_batch_size=16") if GPUS else ()
    os.environ["LOCKSTEP_SHARE_GPU"] = str(int(GPUS == 1))
    fingerprints = {}
    for processes, strategy in ((1, "ddp"), (max(2, GPUS), "ddp"), (max(2, GPUS), "fsdp")):
        name, layout = f"{strategy}-on-{processes}", (*common, f"train.strategy={strategy}")
        figures = _train(name, processes, *layout, "train.exact=true")
        figures["fingerprint"] = fingerprints[name] = read_object(Path("runs", name, "summary.json"))["fingerprint"]
        if processes <= max(1, GPUS):
            usual = _train(f"usual-{name}", processes, *layout)
            figures["time_over_usual"] = usual["tokens_per_second"] / figures["tokens_per_second"]
        yield name, figures
    if len(set(fingerprints.values())) > 1:
        raise SystemExit(f"The layouts ended on different weights: {fingerprints}.")


def profile() -> Figures:
    """Where the time of two steps of gpt-124m goes, at a quarter of its batch."""
    batch = ["data.batch_size=128"] if GPUS else []
    _train("profile", 1, "--config=gpt-124m", "task.sample_bytes=0", *GPT, *batch, "log.profile={start: 7, steps: 2}")
    events = json.loads(next(Path("runs/profile/profile").glob("*.json")).read_text())["traceEvents"]
    kinds = ("kernel", "gpu_memcpy", "gpu_memset") if GPUS else ("cpu_op",)
    work = sorted((each for each in events if each.get("cat") in kinds), key=lambda each: each["ts"])
    by_name, busy, end = Counter[str](), 0.0, work[0]["ts"]
    for event in work:
        by_name[event["name"][:120]] += event["dur"]
        busy += max(0, event["ts"] + event["dur"] - max(end, event["ts"]))
        end = max(end, event["ts"] + event["dur"])
    span = end - work[0]["ts"]
    yield "step", {"milliseconds": span / 2000, "device_busy": busy / span, "kernels": len(work) // 2}
    yield "host_waits", Counter(each["name"] for each in events if each.get("name", "").endswith("Synchronize"))
    yield "share_of_the_step", {name: round(time / span, 4) for name, time in by_name.most_common(25)}


def llama() -> Figures:
    """A Llama of 200M parameters under fsdp in bf16, with activation checkpointing: eager, then compiled."""
    processes = GPUS or 2
    overrides = _llama_config(processes)
    losses = []
    for name, compiled in (("eager", "false"), ("compiled", "true")):
        yield name, (figures := _train(name, processes, *overrides, f"train.compile={compiled}"))
        losses.append(figures["loss"])
    _check_losses_agree(*losses)


def context() -> Figures:
    """That Llama with each row split over two processes, beside the same run without that."""
    yield from _beside_the_usual("Llama", 2, "train.parallel.context=2")


def tensor() -> Figures:
    """The same with each layer split."""
    yield from _beside_the_usual("Llama", 2, "train.parallel.tensor=2")


def expert() -> Figures:
    """The same for a Qwen3-MoE with eight experts in each layer."""
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512 if GPUS else 32}
    yield from _beside_the_usual("Qwen3Moe", 2, "train.parallel.expert=2", **experts)


def fp8() -> Figures:
    """That Llama on one device in fp8, beside bf16. On a GPU both are compiled."""
    yield from _beside_the_usual("Llama", 1, "train.precision=fp8", f"train.compile={bool(GPUS)}")


def _beside_the_usual(family: str, processes: int, setting: str, *common: str, **shape: int) -> Figures:
    """Two processes share a single GPU over gloo, which shows their memory and says nothing of their speed."""
    os.environ["LOCKSTEP_SHARE_GPU"] = str(int(GPUS == 1))
    overrides = [*_llama_config(1, family, **shape), "train.steps=10", *common]
    yield "usual", (usual := _train("usual", processes, *overrides))
    yield setting, (changed := _train("changed", processes, *overrides, setting))
    _check_losses_agree(usual["loss"], changed["loss"])


def _check_losses_agree(usual: float, other: float) -> None:
    if not abs(other / usual - 1) < 0.02:
        raise SystemExit(f"The second run ended at a loss of {other}, and the first at {usual}.")


def _llama_config(processes: int, family: str = "Llama", **more: int) -> list[str]:
    """Write the config of a model of Llama's shape, and return the arguments that train it."""
    width, layers, length, words = (1024, 12, 2048, 32768) if GPUS else (64, 2, 32, 512)
    shape = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
    shape |= {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": words}
    settings = {"_target_": f"transformers.{family}Config", **shape, **more}
    model = {"_target_": f"transformers.{family}ForCausalLM", "config": settings}
    config = {
        "task": {"_target_": "runner.hf.CausalLM", "model": model},
        "data": {"train": {"_target_": "runner.recipes.gpt.corpus", "split": "train", "context": length - 1}},
        "train": {"steps": 15, "precision": "bf16", "strategy": "fsdp", "clip_grad_norm": 1.0},
        "optimizer": {"lr": 3e-4},
    }
    Path("llama.json").write_text(json.dumps(config))
    batches = f"data={{batch_size: {16 * processes}, micro_batch_size: 8, drop_last: true}}"
    return ["--config=llama.json", batches, f"train.activation_checkpointing={family}DecoderLayer"]


def saves() -> Figures:
    """How long a save of 1 GB stalls training, beside `torch.save`."""
    from benchmarks import checkpoints

    for name, background in (("background", True), ("foreground", False)):
        yield name, checkpoints.measure(background, checkpoints.WIDTH if GPUS else 128)


def plan() -> Figures:
    """The peak that `lockstep plan` gives, beside CUDA's own."""
    from benchmarks import plan

    yield from plan.compare(plan.CASES) if GPUS else plan.compare([("fsdp", "bf16", 8)], width=128)


def _train(name: str, processes: int, *arguments: str) -> dict[str, Any]:
    """A run through `accelerate launch runner/train.py`, and its figures after the first five steps."""
    peak = _PEAK or 1e12 * _NOMINAL_TFLOPS
    quiet = f"name={name}", "data.val=null", "log.every_steps=5", "log.wandb.mode=disabled", "checkpoint.keep_best=0"
    script = str(ROOT / "runner/train.py")
    subprocess.run(
        harness.accelerate(processes, script, *arguments, *quiet, f"log.peak_tflops={peak / 1e12}"), check=True
    )
    _, *lines = read_lines(Path("runs", name, "metrics.jsonl"))
    speed, mfu = (
        statistics.harmonic_mean(line[f"perf/{key}"] for line in lines) for key in ("tokens_per_second", "mfu")
    )
    return {
        "processes": processes,
        "tokens_per_second": speed,
        "flops_per_token": round(mfu * peak * processes / speed, -3),
        "mfu": mfu if _PEAK else None,
        "peak_memory_mb": lines[-1]["perf/peak_memory_mb"],
        "data_wait": lines[-1]["perf/data_wait"],
        "loss": lines[-1]["train/loss"],
    }


STAGES: dict[str, Callable[[], Figures]] = {
    each.__name__: each for each in (tests, gpt, exact, profile, llama, saves, plan, context, tensor, expert, fp8)
}

if __name__ == "__main__":
    gathered = {}
    for key, value in STAGES[sys.argv[1]]():
        gathered[key] = value
        write_atomically(Path("figures.json"), json.dumps(gathered))
