"""Whether a run fits its devices, and if not, the least change with which it does."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from runner.config.external.reconcile import reconcile
from runner.config.schema import Config
from runner.config.strategies import traits_of
from runner.config.targets import in_project
from runner.distributed.model.blocks import blocks_of
from runner.distributed.refusals import refusals
from runner.optim.check import optimizer_sections, trial_optimizer
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.seeds import generators_restored
from runner.runtime.torch_internals import join_fake_group
from runner.setup.loaders import micro_batch_size
from runner.setup.objects import GivenObjects, build_objects, build_task
from runner.tools.plan.estimate import Estimate, OneOfMany, arithmetic, bytes_sent, estimate, sizes_of
from runner.tools.plan.ledger import Kind, without_weights

USABLE = 0.9  # of a device's memory. The rest is for CUDA's context, NCCL's buffers and the allocator's gaps
Changes = dict[str, Any]


class Planner:
    """Plans a config for `processes` devices. It must be the only user of torch.distributed in this process."""

    def __init__(self, config: Config, processes: int) -> None:
        self._processes, config = processes, reconcile(config, processes)
        with ExitStack() as self._stack:
            self._stack.enter_context(in_project(config))
            self._stack.enter_context(generators_restored())
            with without_weights():
                task = build_task(_reading_no_weights(config))
            if lazy := [name for name, each in task.named_parameters() if torch.nn.parameter.is_lazy(each)]:
                raise InputError(f"The task's {lazy[0]} is lazy, so its size is not known. Give that layer its sizes.")
            world = OneOfMany(torch.device("cpu"), 0, processes)
            self._objects = build_objects(config, GivenObjects(task, val={}, test={}), world)
            size = micro_batch_size(config.data, self._objects.train, world, None)
            self.config = config.replacing({"data.micro_batch_size": size})
            if refused := self._refusals(self.config):
                raise InputError("\n".join(refused))
            self.sizes = sizes_of(task, config)
            join_fake_group(processes)
            self._stack.callback(dist.destroy_process_group)
            self._stack = self._stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def estimate(self, changes: Changes) -> Estimate:
        """What each process needs, with these `changes` to the config."""
        return estimate(self._objects, self.sizes, self.config.replacing(changes), self._processes)

    def report(self, memory: int) -> bool:
        """Print the plan for devices of `memory` bytes, and return whether it fits."""
        config, sizes, found, room = self.config, self.sizes, self.estimate({}), int(USABLE * memory)
        train, peak, size = config.train, found.memory.total(), config.data.micro_batch_size
        layout = [console.counted(self._processes, "process"), train.strategy, train.precision]
        layout += [f"in groups of {train.shard_size}"] * bool(train.shard_size) + ["exact"] * train.exact
        rows = [
            ["layout", ", ".join(layout)],
            ["parameters", f"{sum(each.numel() for each in self._objects.task.parameters()):,}"],
            ["each process", console.counted(found.rounds, "micro-batch") + f" of up to {size}" * bool(size)],
            ["peak memory", in_units(peak)],
            *([f"  {kind}", in_units(found.memory[kind])] for kind in Kind if found.memory[kind]),
            ["sent in a step", f"{in_units(bytes_sent(sizes, train, self._processes, found.rounds))} by each process"],
            ["checkpoint", in_units(sizes.saved + sizes.state + sizes.trainable * bool(train.ema_decay))],
        ]
        console.say(console.table(rows) + "\n")
        if (batch := config.data.batch_size) and size and (busy := -(-batch // size)) < self._processes:
            console.warn(f"A batch has work for {busy} of the processes. Lower data.micro_batch_size to use the rest.")
        if found.untraced:
            console.say(f"A step could not be traced, so this is arithmetic, without activations. {found.untraced}")
        elif train.compile:
            console.say("The step was traced uncompiled. Compiled code usually keeps fewer activations.")
        verdict = "It fits" + ", but for its activations" * bool(found.untraced) if peak <= room else "It does not fit"
        console.say(f"{verdict}: {in_units(peak)} of {in_units(room)}, which is {USABLE:.0%} of {in_units(memory)}.")
        if peak > room:
            console.say(self._advice(found, room))
        return peak <= room

    def _advice(self, found: Estimate, room: int) -> str:
        for changes in self._candidates():
            config = self.config.replacing(changes)
            if self._refusals(config) or arithmetic(self.sizes, config.train, self._processes).total() > room:
                continue
            if fitting := self._shrunk(changes, self.estimate(changes) if changes else found, room):
                changes, peak = fitting
                words = " ".join(f"{key}={'null' if value is None else value}" for key, value in changes.items())
                note = " Under train.exact, that size is part of what is learned." * (
                    config.train.exact and "data.micro_batch_size" in changes
                )
                return f"With {words} it takes up to {in_units(peak)}.{note}"
        return "No micro-batch size, activation checkpointing or strategy makes it fit. Ask for more or larger GPUs."

    def _candidates(self) -> Iterator[Changes]:
        """The least first. Each may also have its micro-batches made smaller."""
        train, weights = self.config.train, Counter[str]()
        for block in blocks_of(self._objects.task):
            if any(block.children()):  # a single layer keeps its input either way
                weights[type(block).__name__] += sum(each.numel() for each in block.parameters())
        recomputed: list[Changes] = [{}]
        if weights and not train.activation_checkpointing:
            recomputed.append({"train.activation_checkpointing": weights.most_common(1)[0][0]})
        sharded: Changes = {"train.shard_size": None} if train.shard_size else {}
        if not traits_of(train.strategy).shards_weights:
            sharded = {"train.strategy": "fsdp"} | ({"train.offload": "none"} if train.offload != "none" else {})
            sharded |= {} if train.deepspeed is None else {"train.deepspeed": None}
        yield from recomputed
        yield from (sharded | each for each in recomputed if sharded and self._processes > 1)

    def _shrunk(self, changes: Changes, found: Estimate, room: int) -> tuple[Changes, int] | None:
        """The largest micro-batch size that fits. Between two sizes, the peak is below the line through theirs."""
        size, peak = self.config.data.micro_batch_size, found.memory.total()
        if peak <= room:
            return changes, peak
        if not size or size == 1 or found.untraced:
            return None
        least = self.estimate(changes | {"data.micro_batch_size": 1}).memory.total()
        if least > room:
            return None
        # Smaller micro-batches accumulate, so all gradients are there at their peak.
        gradients = arithmetic(self.sizes, self.config.replacing(changes).train, self._processes)[Kind.GRADIENTS]
        slope = (peak + max(0, gradients - found.memory[Kind.GRADIENTS]) - least) / (size - 1)
        fitting = 1 + int((room - least) / slope)
        return changes | {"data.micro_batch_size": fitting}, int(least + slope * (fitting - 1))

    def _refusals(self, config: Config) -> list[str]:
        sections = optimizer_sections(config)
        optimizers = {name: trial_optimizer(section) for name, section in sections.items()}
        device = torch.device("cpu" if config.train.device == "cpu" else "cuda")
        return [text for _, text in refusals(self._objects.task, optimizers, config.train, self._processes, device)]


def _reading_no_weights(config: Config) -> Config:
    """transformers would read a pretrained model's weights, and convert them, before any hook sees them."""
    task = config.task or {}
    is_pretrained = str(task.get("_target_")).startswith("runner.hf.") and isinstance(task.get("model"), str)
    return config.replacing({"task.device_map": "meta", "task.use_kernels": False}) if is_pretrained else config


def in_units(count: float) -> str:
    """Bytes, in units of 1024."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    amount, unit = count / 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{amount:.1f} {unit}" if power and amount < 100 else f"{amount:.0f} {unit}"
