"""Tells whether a run fits its devices, and if not, the mildest change with which it does."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from runner.config.external.reconcile import reconcile
from runner.config.schema import Config
from runner.config.strategies import traits_of
from runner.config.targets import in_project
from runner.distributed.model.blocks import blocks_of
from runner.distributed.refusals import refusals
from runner.optim.check import optimizer_sections, trial_optimizer
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.process import USABLE_GPU_MEMORY
from runner.runtime.seeds import generators_restored
from runner.setup.loaders import micro_batch_size
from runner.setup.objects import GivenObjects, build_objects, build_task
from runner.tasks.task import members_of
from runner.tools.plan.estimate import Estimate, arithmetic, estimate, shares_of, sizes_of
from runner.tools.plan.layouts import OneOfMany, fake_processes, layouts_for
from runner.tools.plan.ledger import Kind, without_weights

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_USUAL_NODE = 8  # GPUs, unless slurm.gpus_per_node says

Changes = dict[str, Any]  # new values for a config, by dotted key


class Planner:
    """Plans a config for `processes` devices. It must be the only user of torch.distributed in this process."""

    def __init__(self, config: Config, processes: int) -> None:
        self._processes = processes
        self._finds_size = config.data.micro_batch_size == "auto"
        config = reconcile(config, processes)
        with ExitStack() as stack:
            stack.enter_context(in_project(config))
            stack.enter_context(generators_restored())
            task = _build_without_weights(config)
            stack.enter_context(fake_processes(processes))
            world = OneOfMany(processes, config.train.parallel)
            self._objects = build_objects(config, GivenObjects(task, val={}, test={}), world)
            config = self._objects.config
            size = micro_batch_size(config.data, self._objects.train, world, None)
            self.config = config.replacing({"data.micro_batch_size": size})
            refused = self._refusals(self.config)
            if refused:
                raise InputError("\n".join(refused))
            self.sizes = sizes_of(task, config)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def estimate(self, changes: Changes) -> Estimate:
        """Return what each process needs, with these `changes` to the config."""
        return estimate(self._objects, self.sizes, self.config.replacing(changes), self._processes)

    def report(self, memory: int) -> bool:
        """Print the plan for devices of `memory` bytes, and return whether it fits."""
        room = int(USABLE_GPU_MEMORY * memory)
        needs = self.estimate({})
        fitting = self._shrink_to_fit({}, needs, room) if self._finds_size else None
        if fitting and fitting[0]:
            self.config = self.config.replacing(fitting[0])
            needs = self.estimate({})
        console.say(console.table(self._rows(needs)) + "\n")
        self._warn_of_idle_processes()
        if needs.untraced:
            console.say(f"A step could not be traced, so this is arithmetic, without activations. {needs.untraced}")
        elif self.config.train.compile:
            console.say("The step was traced uncompiled. Compiled code usually keeps fewer activations.")

        peak = needs.memory.total()
        fits = peak <= room
        if not fits:
            verdict = "It does not fit"
        elif needs.untraced:
            verdict = "It fits, but for its activations"
        else:
            verdict = "It fits"
        of_memory = f"{USABLE_GPU_MEMORY:.0%} of {in_units(memory)}"
        console.say(f"{verdict}: {in_units(peak)} of {in_units(room)}, which is {of_memory}.")
        if not fits:
            console.say(self._advice(needs, room))
        return fits

    def _rows(self, needs: Estimate) -> list[list[str]]:
        """Return the rows of the plan's table."""
        train = self.config.train
        layout = [console.counted(self._processes, "process"), train.strategy, train.precision]
        if train.parallel.least_processes > 1:
            layout.append(str(train.parallel))
        if train.shard_size:
            layout.append(f"in groups of {train.shard_size}")
        if train.exact:
            layout.append("exact")
        parameters = sum(parameter.numel() for parameter in self._objects.task.parameters())
        micro_batches = console.counted(needs.rounds, "micro-batch")
        if self.config.data.micro_batch_size:
            micro_batches += f" of up to {self.config.data.micro_batch_size}"
        checkpoint = self.sizes.saved + self.sizes.state
        if train.ema_decay:
            checkpoint += self.sizes.trainable

        rows = [
            ["layout", ", ".join(layout)],
            ["parameters", f"{parameters:,}"],
            ["each process", micro_batches],
            ["peak memory", in_units(needs.memory.total())],
        ]
        for kind in Kind:
            if needs.memory[kind]:
                rows.append([f"  {kind}", in_units(needs.memory[kind])])
        rows.append(["sent in a step", f"{in_units(needs.sent)} by each process"])
        rows.append(["checkpoint", in_units(checkpoint)])
        return rows

    def _warn_of_idle_processes(self) -> None:
        data = self.config.data
        if not data.batch_size or not data.fixed_micro_batch_size:
            return
        busy = math.ceil(data.batch_size / data.fixed_micro_batch_size) * self.config.train.parallel.team_size
        if busy < self._processes:
            console.warn(f"A batch has work for {busy} of the processes. Lower data.micro_batch_size to use the rest.")

    def _refusals(self, config: Config) -> list[str]:
        """Return the reasons for which a launch would refuse this config."""
        sections = optimizer_sections(config)
        optimizers = {name: trial_optimizer(section) for name, section in sections.items()}
        device = torch.device("cpu" if config.train.device == "cpu" else "cuda")
        problems = refusals(self._objects.task, optimizers, config.train, self._processes, device)
        return [text for _, text in problems]

    # What to change when it does not fit

    def _advice(self, unchanged: Estimate, room: int) -> str:
        """Return a sentence that names the mildest change with which the run fits in `room` bytes."""
        least_activations = 0.0  # of one sample, on all processes that share it, as far as it has been traced
        for candidate in self._candidates():
            config = self.config.replacing(candidate)
            team_size = config.train.parallel.team_size
            try:
                least = self._arithmetic(config).total()
            except InputError:  # the task cannot be split so
                continue
            if "train.parallel" in candidate:
                least += int(least_activations / team_size)
            if self._refusals(config) or least > room:  # which spares a trace
                continue
            needs = self.estimate(candidate) if candidate else unchanged
            fitting = self._shrink_to_fit(candidate, needs, room)
            if fitting is None:
                if "train.parallel" not in candidate:
                    size = config.data.fixed_micro_batch_size or 1
                    least_activations = needs.memory[Kind.ACTIVATIONS] * team_size / size
                continue

            changes, peak = fitting
            advice = f"With {_as_overrides(changes)} it takes up to {in_units(peak)}."
            if config.train.exact and "data.micro_batch_size" in changes:
                advice += " Under train.exact, that size is part of what is learned."
            return advice
        return "No micro-batch size, recomputing, strategy or layout makes it fit. Ask for more or larger GPUs."

    def _candidates(self) -> Iterator[Changes]:
        """Yield config changes that save memory, the mildest first. Each may also get smaller micro-batches."""
        recomputing: list[Changes] = [{}]
        block_class = self._largest_block_class()
        if block_class and not self.config.train.activation_checkpointing:
            recomputing.append({"train.activation_checkpointing": block_class})
        yield from recomputing

        sharding = self._full_sharding()
        if sharding and self._processes > 1:
            for changes in recomputing:
                yield sharding | changes

        if members_of(self._objects.task).parallelize and (
            sharding or not traits_of(self.config.train.strategy).uses_deepspeed
        ):
            on_a_node = self.config.slurm.gpus_per_node if self.config.slurm.gpus_per_node > 1 else _USUAL_NODE
            present = self.config.train.parallel
            for layout in layouts_for(self._processes, on_a_node):
                if layout.team_size >= present.team_size:
                    sizes = {name: size for name, size in layout if size > 1 or size != getattr(present, name)}
                    yield sharding | recomputing[-1] | {"train.parallel": sizes}

    def _arithmetic(self, config: Config) -> Counter[Kind]:
        return arithmetic(shares_of(self._objects.task, self.sizes, config.train, self._processes), config.train)

    def _largest_block_class(self) -> str | None:
        """Return the name of the class of blocks that holds the most weights, of those worth recomputing."""
        weights = Counter[str]()
        for block in blocks_of(self._objects.task):
            if any(block.children()):  # a single layer keeps its input either way
                weights[type(block).__name__] += sum(parameter.numel() for parameter in block.parameters())
        if not weights:
            return None
        name, _ = weights.most_common(1)[0]
        return name

    def _full_sharding(self) -> Changes:
        """Return the changes that shard the weights over all processes. There are none if the config does so."""
        train = self.config.train
        changes: Changes = {}
        if not traits_of(train.strategy).shards_weights:
            changes["train.strategy"] = "fsdp"
            if train.offload != "none":
                changes["train.offload"] = "none"
            if train.deepspeed is not None:
                changes["train.deepspeed"] = None
        elif train.shard_size:
            changes["train.shard_size"] = None
        return changes

    def _shrink_to_fit(self, changes: Changes, needs: Estimate, room: int) -> tuple[Changes, int] | None:
        """Return `changes` with the largest micro-batch size that fits, and the peak with it, or None if no size fits.

        Between two sizes, the peak is below the line through their peaks. So one more trace, of size 1, is enough.
        """
        peak = needs.memory.total()
        if peak <= room:
            return changes, peak
        size = self.config.data.fixed_micro_batch_size
        if not size or size == 1 or needs.untraced:
            return None
        peak_at_one = self.estimate(changes | {"data.micro_batch_size": 1}).memory.total()
        if peak_at_one > room:
            return None

        # Smaller micro-batches accumulate, so all gradients are there at their peak.
        all_gradients = self._arithmetic(self.config.replacing(changes))[Kind.GRADIENTS]
        peak += max(0, all_gradients - needs.memory[Kind.GRADIENTS])
        bytes_per_sample = (peak - peak_at_one) / (size - 1)
        fitting_size = 1 + int((room - peak_at_one) / bytes_per_sample)
        fitting_peak = int(peak_at_one + bytes_per_sample * (fitting_size - 1))
        return changes | {"data.micro_batch_size": fitting_size}, fitting_peak


def _build_without_weights(config: Config) -> torch.nn.Module:
    """Return the config's task, with its parameters on the meta device."""
    node = config.task or {}
    is_pretrained = str(node.get("_target_")).startswith("runner.hf.") and isinstance(node.get("model"), str)
    if is_pretrained:  # transformers would read its weights, and convert them, before any hook sees them
        config = config.replacing({"task.device_map": "meta", "task.use_kernels": False})
    with without_weights():
        task = build_task(config)
    for name, parameter in task.named_parameters():
        if torch.nn.parameter.is_lazy(parameter):
            raise InputError(f"The task's {name} is lazy, so its size is not known. Give that layer its sizes.")
    return task


def _as_overrides(changes: Changes) -> str:
    """Return changes as they are written on the command line."""
    overrides = []
    for key, value in changes.items():
        text = "null" if value is None else value
        if isinstance(value, dict):
            overrides += [f"{key}.{name}={item}" for name, item in value.items()]
        else:
            overrides.append(f"{key}={text}")
    return " ".join(overrides)


def in_units(count: float) -> str:
    """Return a number of bytes as text, such as `1.5 GiB`."""
    power = 0
    while power < len(_UNITS) - 1 and count >= 1024 ** (power + 1):
        power += 1
    amount = count / 1024**power
    if power > 0 and amount < 100:
        return f"{amount:.1f} {_UNITS[power]}"
    return f"{amount:.0f} {_UNITS[power]}"
