"""Loops as people write them by hand, and Lockstep on the same job."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, TensorDataset, default_collate

import runner
from benchmarks.harness import DEVICE, LOG_EVERY, Tick, Workload, to_device
from runner.runtime.events import Handler


def loader(workload: Workload) -> DataLoader[Any]:
    size = workload.micro_batch_size or workload.batch_size
    return DataLoader(workload.data, size, shuffle=True, drop_last=True, pin_memory=DEVICE.type == "cuda")


def accumulation(workload: Workload, processes: int = 1) -> int:
    return workload.batch_size // (workload.micro_batch_size or workload.batch_size) // processes


def optimizer_and_schedule(workload: Workload, task: nn.Module, **options: Any) -> tuple[Any, Any]:
    optimizer = torch.optim.AdamW(task.parameters(), workload.lr, **options)
    return optimizer, OneCycleLR(optimizer, workload.lr, total_steps=workload.steps)


def autocast(workload: Workload) -> Any:
    return torch.autocast(DEVICE.type, torch.bfloat16) if workload.bf16 else contextlib.nullcontext()


def finish_step(optimizer: Any, schedule: Any) -> None:
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()


def report(step: int, loss: torch.Tensor, tick: Tick) -> None:
    if step % LOG_EVERY == 0:
        print(loss.item())
    tick()


def textbook(workload: Workload, task: nn.Module, tick: Tick) -> None:
    optimizer, schedule = optimizer_and_schedule(workload, task.to(DEVICE))
    batches, count = iter(loader(workload)), accumulation(workload)
    for step in range(1, workload.steps + 1):
        for batch in itertools.islice(batches, count):
            with autocast(workload):
                loss = task(to_device(batch))
            (loss / count if count > 1 else loss).backward()
        nn.utils.clip_grad_norm_(task.parameters(), 1.0)
        finish_step(optimizer, schedule)
        report(step, loss, tick)


def _gathered(workload: Workload, rank: int, processes: int) -> Iterator[Any]:
    data, size = workload.data, workload.micro_batch_size or workload.batch_size
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    for rows in order.split(size)[rank::processes]:
        if isinstance(data, TensorDataset):
            yield to_device([tensor.index_select(0, rows) for tensor in data.tensors])
        else:
            yield to_device(default_collate([data[row] for row in rows.tolist()]))


def tuned(workload: Workload, task: nn.Module, tick: Tick) -> None:
    """Fused AdamW, one gather for each batch, and under DDP one reduction for each step."""
    rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    optimizer, schedule = optimizer_and_schedule(workload, task.to(DEVICE), fused=True)
    model: Any = nn.parallel.DistributedDataParallel(task, gradient_as_bucket_view=True) if processes > 1 else task
    forward = torch.compile(model) if workload.compile else model
    batches, count = _gathered(workload, rank, processes), accumulation(workload, processes)
    parameters = list(task.parameters())
    for step in range(1, workload.steps + 1):
        for number, batch in enumerate(itertools.islice(batches, count), 1):
            with model.no_sync() if processes > 1 and number < count else contextlib.nullcontext():
                with autocast(workload):
                    loss = forward(batch)
                (loss / count if count > 1 else loss).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        finish_step(optimizer, schedule)
        report(step, loss, tick)


def by_hand_with_deepspeed(workload: Workload, task: nn.Module, tick: Tick) -> None:
    from runner.distributed.deepspeed_internals import import_deepspeed

    count = accumulation(workload, dist.get_world_size())
    optimizer, schedule = optimizer_and_schedule(workload, task.to(DEVICE), fused=True)
    settings = {
        "train_micro_batch_size_per_gpu": workload.micro_batch_size,
        "gradient_accumulation_steps": count,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 2**23},
    }
    engine, *_ = import_deepspeed(DEVICE).initialize(
        model=task, optimizer=optimizer, lr_scheduler=schedule, config=settings
    )
    batches = _gathered(workload, dist.get_rank(), dist.get_world_size())
    for step in range(1, workload.steps + 1):
        for batch in itertools.islice(batches, count):
            engine.backward(loss := engine(batch))
            engine.step()
        report(step, loss, tick)
    engine.destroy()


def lockstep(workload: Workload, task: nn.Module, tick: Tick, **settings: Any) -> None:
    """With its defaults, less W&B, which no contender has. `settings` are keys of the config's `train`."""
    train = {"steps": workload.steps, "clip_grad_norm": 1.0, "compile": workload.compile, **settings}
    with tempfile.TemporaryDirectory() as folder:
        shared = [folder]
        if dist.is_initialized():
            dist.broadcast_object_list(shared)
        config = {
            "run_dir": shared[0],
            "data": {"batch_size": workload.batch_size, "micro_batch_size": workload.micro_batch_size},
            "train": train | {"precision": "bf16" if workload.bf16 else "fp32"},
            "optimizer": {"lr": workload.lr},
            "log": {"every_steps": LOG_EVERY, "wandb": {"mode": "disabled"}},
        }
        stopwatch = Handler("after_step", lambda _: tick(), is_builtin=True)  # no part of the workload
        runner.fit(config, task=task, train=workload.data, callbacks=[stopwatch])
