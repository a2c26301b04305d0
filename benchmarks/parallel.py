"""`train.parallel` on two processes: its memory beside one process's and the plan's, and its time beside a loop's."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import runner
from benchmarks import harness, loops
from benchmarks.harness import DEVICE, Tick, Workload, accelerate, print_table
from benchmarks.memory import peak_since_last_call_mb
from runner.config.load import load_config
from runner.hf import CausalLM
from runner.parallel import Mesh
from runner.parallel.experts import IS_STACK_OF_EXPERTS
from runner.tools.plan.planner import Planner

KINDS = ("context", "tensor", "expert")
_ROUNDS = 31
_WORDS = 2048
# For the memory: what each kind splits is most of what there is. For the time, the same models are made narrower.
_WIDTHS = {"context": 256, "tensor": 1024, "expert": 512}
_LENGTHS = {"context": 8192, "tensor": 64, "expert": 64}


def model(kind: str, width: int) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4, "vocab_size": _WORDS}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8}
    if kind != "expert":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    mixture = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **mixture))


def rows(length: int, count: int = 64, documents: int = 1) -> list[dict[str, Tensor]]:
    tokens = torch.randint(_WORDS, (count, length), generator=torch.Generator().manual_seed(0))
    positions = {"position_ids": torch.arange(length // documents).repeat(documents)} if documents > 1 else {}
    return [{"input_ids": row, **positions} for row in tokens]


# Memory


def config_of(kind: str, size: int, scale: float = 1.0, documents: int = 1) -> dict[str, Any]:
    width = int(_WIDTHS[kind] * scale)
    length = int(_LENGTHS[kind] * scale) if kind == "context" else _LENGTHS[kind]
    return {
        "task": {
            "_target_": "runner.hf.CausalLM",
            "model": {"_target_": f"{__package__}.parallel.model", "kind": kind, "width": width},
        },
        "data": {
            "train": {"_target_": f"{__package__}.parallel.rows", "length": length, "documents": documents},
            "batch_size": 1 if kind == "context" else 4,
            "micro_batch_size": 1,
        },
        "train": {"steps": 2, "parallel": {kind: size}, "device": DEVICE.type},
        "log": {"wandb": {"mode": "disabled"}, "peak_tflops": 0},
    }


def measure_here(folder: str, config: dict[str, Any]) -> None:
    """Write, in MB, the second step's peak, what the step adds, and the weights that this process holds."""
    small = json.loads(json.dumps(config))
    small["task"]["model"]["width"] = 64
    small["data"]["train"]["length"] = 32
    runner.fit(small | {"run_dir": f"{folder}/warm-up"})  # the libraries' imports, code and caches are no tensors
    peak_since_last_call_mb()
    bare = peak_since_last_call_mb()
    figures = {}

    def before(run: runner.Run) -> None:
        peak_since_last_call_mb()
        figures["before"] = peak_since_last_call_mb()
        figures["weights"] = {name: weight.nbytes / 2**20 for name, weight in run.task.named_parameters()}

    def after(run: runner.Run) -> None:
        peak = peak_since_last_call_mb()
        figures.update(peak=peak - bare, added=peak - figures["before"])

    callbacks = [runner.on("before_step", before, once=2), runner.on("after_step", after, once=2)]
    runner.fit(config | {"run_dir": f"{folder}/run"}, callbacks=callbacks)
    Path(folder, f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(figures))


def measured(config: dict[str, Any], processes: int) -> dict[str, Any]:
    """Return the figures of the process with the highest peak."""
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # else glibc keeps some freed memory
    with tempfile.TemporaryDirectory() as folder:
        command = accelerate(processes, "-m", "benchmarks.parallel", folder, json.dumps(config))
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
        return max((json.loads(path.read_text()) for path in Path(folder).glob("*.json")), key=lambda of: of["peak"])


def memory_of(kind: str, scale: float = 1.0) -> dict[str, float]:
    """Return what one process and each of two hold of what this kind splits, and the two's peak beside the plan."""
    one = measured(config_of(kind, 1, scale), 1)
    two = measured(config_of(kind, 2, scale), 2)
    with closing(Planner(load_config(config_of(kind, 2, scale)), 2)) as planner:
        planned = planner.estimate({}).memory.total() / 2**20
    held = [one["added"], two["added"]]
    if kind != "context":
        split = [name for name, size in two["weights"].items() if size != one["weights"][name]]
        held = [sum(figures["weights"][name] for name in split) for figures in (one, two)]
    return {"on_one_mb": held[0], "on_two_mb": held[1], "peak_mb": two["peak"], "planned_mb": planned}


# Time


def by_hand(kind: str, workload: Workload, task: Any, tick: Tick) -> None:
    """The task's own split in a plain loop, with fused AdamW, clipping and DDP where there are replicas."""
    meshes = init_device_mesh(DEVICE.type, tuple(2 if name == kind else 1 for name in KINDS), mesh_dim_names=KINDS)
    rank = dist.get_rank()
    task.to(DEVICE).parallelize(Mesh({name: meshes[name] for name in KINDS}))
    experts = [weight for weight in task.parameters() if hasattr(weight, IS_STACK_OF_EXPERTS)]
    for weight in experts:
        weight.data = weight.data.chunk(2)[rank].clone()
        weight.requires_grad_(False)  # so that DDP leaves them alone
    forward = task if kind == "tensor" else nn.parallel.DistributedDataParallel(task, gradient_as_bucket_view=True)
    split = [weight.requires_grad_(True) for weight in experts]
    split += [weight for weight in task.parameters() if isinstance(weight, DTensor)]
    whole = [weight for weight in task.parameters() if not any(weight is other for other in split)]
    groups = [{"params": weights} for weights in (whole, split) if weights]  # one kernel cannot take both kinds
    optimizer = torch.optim.AdamW(groups, workload.lr, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, workload.lr, total_steps=workload.steps)

    tokens = torch.stack([row["input_ids"] for row in workload.data]).to(DEVICE)
    for step, batch in zip(range(1, workload.steps + 1), tokens.split(workload.batch_size), strict=False):
        loss = forward({"input_ids": batch.chunk(2)[rank] if kind == "expert" else batch})
        loss.backward()
        pieces = [weight.grad.to_local() if isinstance(weight, DTensor) else weight.grad.div_(2) for weight in split]
        gradients = [weight.grad for weight in whole]
        square = nn.utils.get_total_norm(pieces).square()
        if pieces:
            dist.all_reduce(square)
        norm = (square + nn.utils.get_total_norm(gradients).square()).sqrt()
        torch._foreach_mul_(gradients + pieces, (1 / (norm + 1e-6)).clamp(max=1))
        loops.finish_step(optimizer, schedule)
        loops.report(step, loss, tick)


def time_here() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    for kind in KINDS:
        workload = Workload(
            task=partial(lambda kind: CausalLM(model(kind, 128 if kind == "expert" else 256)), kind),
            data=rows(256, count=128),
            batch_size=4 if kind == "expert" else 2,
            steps=9,
            micro_batch_size=2,
            lr=1e-4,
        )
        pair = {"By hand": partial(by_hand, kind), "Lockstep": partial(loops.lockstep, parallel={kind: 2})}
        harness.compare(f"Time under {kind}: 2", workload, pair, _ROUNDS)
    dist.destroy_process_group()


def main() -> None:
    table = []
    for kind in KINDS:
        one, two, peak, planned = memory_of(kind).values()
        table.append(
            [
                kind,
                f"{one:.0f}",
                f"{two:.0f}",
                f"{two / one:.2f}",
                f"{peak:.0f}",
                f"{planned:.0f}",
                f"{planned / peak:.2f}",
            ]
        )
        print(table[-1], file=sys.stderr, flush=True)
    columns = ["Kind", "What it splits, on one", "On two", "Ratio", "Peak on two", "Planned", "Ratio"]
    print_table("Memory, in MB", columns, table)
    packed, plain = (measured(config_of("context", 1, documents=count), 1)["added"] for count in (8, 1))
    print(f"On one process, a step adds {packed:.0f} MB for a row of 8 documents, and {plain:.0f} MB for one of 1.\n")
    subprocess.run(accelerate(2, "-m", "benchmarks.parallel", "time"), check=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["time"]:
        time_here()
    elif sys.argv[1:]:
        measure_here(sys.argv[1], json.loads(sys.argv[2]))
    else:
        main()
