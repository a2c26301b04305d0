"""What a replay prints."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from runner.checkpoint.format import Checkpoint
from runner.config.schema import Config
from runner.distributed.world import World
from runner.runtime.console import counted, table
from runner.runtime.versions import device_name, library_versions
from runner.tools.replay.examiner import GradientFacts, ReplayedUpdate
from runner.tools.replay.record import Gap, RecordedStep

_GRADIENTS_LISTED = 5  # the largest ones
_STEPS_LISTED = 25  # on each side of the examined one


def opening(first: int, last: int, checkpoint: Checkpoint | None, world: World, config: Config) -> str:
    """Return the line that a replay begins with."""
    source = checkpoint.folder.name if checkpoint else "the start"
    layout = f"{counted(world.size, 'process')} under {config.train.strategy}"
    return f"Replaying steps {first} to {last} from {source}, on {layout}."


def pooled(by_rank: Sequence[list[ReplayedUpdate]]) -> list[ReplayedUpdate]:
    """Return each update once, with the micro-batches of all processes."""
    updates = []
    for copies in zip(*by_rank, strict=True):
        micro_batches = []
        for update in copies:
            micro_batches.extend(update.micro_batches)
        updates.append(copies[0]._replace(micro_batches=sorted(micro_batches)))
    return updates


def steps(updates: Sequence[ReplayedUpdate], examined: int) -> str:
    """Return a table of the updates around the examined step, or no text if there are none.

    A logged line is a mean over steps, so a spike in it may belong to any of these.
    """
    rows = []
    for update in updates:
        if abs(update.step - examined) > _STEPS_LISTED:
            continue
        weight = sum(micro.weight for micro in update.micro_batches)
        loss = sum(micro.loss * micro.weight for micro in update.micro_batches) / weight
        remark = "skipped" if update.skipped else ""
        rows.append([f"{update.step} {update.optimizer}", f"{loss:.6g}", f"{update.norm:.6g}", remark])
    if not rows:
        return ""
    return table([["STEP", "LOSS", "GRADIENT NORM", ""], *rows])


def step_in_detail(updates: Sequence[ReplayedUpdate], step: int, processes: int | None) -> Iterator[str]:
    """Yield two tables for each update of a step: its micro-batches, and its largest gradients.

    Args:
        processes: How many made the step in the run, if they were dealt its micro-batches in turn.
    """
    if not updates:
        yield f"Step {step} makes no update: it is in train.skip_steps, or its batch has no weight."
    for update in updates:
        title = f"Step {step}"
        if update.optimizer:
            title += f", optimizer {update.optimizer}"
        yield f"{title}:\n{_micro_batch_table(update, processes)}"
        yield _gradient_table(update)


def _micro_batch_table(update: ReplayedUpdate, processes: int | None) -> str:
    rows = [["MICRO-BATCH", "RAN ON RANK", "WEIGHT", "LOSS", "GRADIENT NORM"]]
    for micro in update.micro_batches:
        rank = str(micro.number % processes) if processes else "-"
        rows.append([str(micro.number), rank, f"{micro.weight:g}", f"{micro.loss:.6g}", f"{micro.norm:.6g}"])
    return table(rows)


def _gradient_table(update: ReplayedUpdate) -> str:
    def size(gradient: GradientFacts) -> float:
        return gradient.norm if math.isfinite(gradient.norm) else math.inf  # a NaN cannot be sorted

    largest_first = sorted(update.gradients, key=size, reverse=True)
    rows = [["PARAMETER", "GRADIENT NORM", "LARGEST ELEMENT"]]
    for gradient in largest_first[:_GRADIENTS_LISTED]:
        rows.append([gradient.parameter, f"{gradient.norm:.6g}", f"{gradient.largest_element:.6g}"])
    return table(rows)


@dataclass
class Verdict:
    """Whether the replayed values are the recorded ones."""

    gaps: list[Gap]
    exact: bool
    precision: str
    added_in_order: bool = False  # whether an earlier release made the steps of this exact run

    @property
    def tolerance(self) -> float:
        """The largest relative gap that counts as round-off."""
        if self.exact:
            return 0.0
        if self.precision == "fp32":
            return 1e-3
        return 2e-2

    @property
    def holds(self) -> bool:
        """Whether the replay has reproduced the run."""
        return all(gap.size <= self.tolerance for gap in self.gaps)

    def told(self, record: RecordedStep, device: torch.device) -> str:
        """Return the verdict in words. If it does not hold, they name the first wrong value and its likely causes."""
        if not self.gaps:
            return "The run has logged nothing since that checkpoint, so there is nothing to compare with."
        lines = [self._describe_match(record)]
        if not self.holds:
            lines = [self._describe_first_mismatch(), *self._likely_causes(record, device)]
        if self.added_in_order:
            lines.append("An earlier release made these steps, and its sum of the gradients rounded differently.")
        return "\n".join(lines)

    def _describe_match(self, record: RecordedStep) -> str:
        last_step = self.gaps[-1].step
        largest = max(gap.size for gap in self.gaps)
        if largest:
            how = f"within {self.tolerance:.1%} (the largest gap is {largest:.1e})"
        else:
            how = "bit for bit"
        text = f"Reproduced {how}: {len(self.gaps)} logged values, up to step {last_step}."
        if last_step < record.step:
            text += f" The run logged nothing of step {record.step} itself."
        return text

    def _describe_first_mismatch(self) -> str:
        gap = next(gap for gap in self.gaps if gap.size > self.tolerance)
        recorded = "not a number" if gap.recorded is None else gap.recorded
        replayed = "not a number" if gap.replayed is None else gap.replayed
        return f"NOT REPRODUCED: at step {gap.step}, {gap.name} was {recorded}, and is {replayed} here."

    def _likely_causes(self, record: RecordedStep, device: torch.device) -> Iterator[str]:
        in_run = {"device": record.launch.get("device_name"), **record.launch.get("versions", {})}
        here = {"device": device_name(device), **library_versions()}
        changed = []
        for name, value in here.items():
            if in_run.get(name) is not None and in_run[name] != value:
                changed.append(f"{name} {in_run[name]}")
        if changed:
            yield f"The run had {', '.join(changed)}, and this machine does not. That alone changes the round-off."
        if not self.exact and not self.added_in_order:
            yield "Without train.exact, round-off differs between layouts, and grows with each step."
        yield "If the code, the data and the config are as they were, and `lockstep verify` agrees, suspect a device."
