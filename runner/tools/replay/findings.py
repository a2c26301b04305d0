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
from runner.tools.replay.examiner import Update
from runner.tools.replay.record import Gap, Record

_LARGEST = 5  # gradients that are listed
_AROUND = 25  # steps that are listed on each side


def opening(first: int, last: int, checkpoint: Checkpoint | None, world: World, config: Config) -> str:
    """The line that a replay begins with."""
    source = checkpoint.folder.name if checkpoint else "the start"
    layout = f"{counted(world.size, 'process')} under {config.train.strategy}"
    return f"Replaying steps {first} to {last} from {source}, on {layout}."


def pooled(by_rank: Sequence[list[Update]]) -> list[Update]:
    """Each update with all processes' micro-batches."""
    return [
        copies[0]._replace(micro_batches=sorted(micro for each in copies for micro in each.micro_batches))
        for copies in zip(*by_rank, strict=True)
    ]


def steps(updates: Sequence[Update], examined: int) -> str:
    """A logged line is a mean over steps, so a spike in it may belong to any of these."""
    rows = []
    for update in (each for each in updates if abs(each.step - examined) <= _AROUND):
        weight = sum(each.weight for each in update.micro_batches)
        loss = sum(each.loss * each.weight for each in update.micro_batches) / weight
        rows.append(
            [f"{update.step} {update.optimizer}", f"{loss:.6g}", f"{update.norm:.6g}", "skipped" * update.skipped]
        )
    return table([["STEP", "LOSS", "GRADIENT NORM", ""], *rows]) if rows else ""


def step_in_detail(updates: Sequence[Update], step: int, processes: int | None) -> Iterator[str]:
    """`processes` made the step at first, and were dealt its micro-batches in turn."""
    if not updates:
        yield f"Step {step} makes no update: it is in train.skip_steps, or its batch has no weight."
    for update in updates:
        rows = [
            [str(number), str(number % processes) if processes else "-", f"{weight:g}", f"{loss:.6g}", f"{norm:.6g}"]
            for number, weight, loss, norm in update.micro_batches
        ]
        title = f"Step {step}{f', optimizer {update.optimizer}' * bool(update.optimizer)}:"
        yield f"{title}\n{table([['MICRO-BATCH', 'RAN ON RANK', 'WEIGHT', 'LOSS', 'GRADIENT NORM'], *rows])}"
        largest = sorted(update.gradients, key=lambda each: -each[1] if math.isfinite(each[1]) else -math.inf)
        rows = [[name, f"{norm:.6g}", f"{most:.6g}"] for name, norm, most in largest[:_LARGEST]]
        yield table([["PARAMETER", "GRADIENT NORM", "LARGEST ELEMENT"], *rows])


@dataclass
class Verdict:
    """Whether the replayed values are the recorded ones."""

    gaps: list[Gap]
    exact: bool
    precision: str

    @property
    def tolerance(self) -> float:
        return 0.0 if self.exact else 1e-3 if self.precision == "fp32" else 2e-2

    @property
    def holds(self) -> bool:
        return all(gap.size <= self.tolerance for gap in self.gaps)

    def told(self, record: Record, device: torch.device) -> str:
        if not self.gaps:
            return "The run has logged nothing since that checkpoint, so there is nothing to compare with."
        if not self.holds:
            step, name, recorded, replayed = next(gap for gap in self.gaps if gap.size > self.tolerance)
            values = ["not a number" if each is None else each for each in (recorded, replayed)]
            found = f"NOT REPRODUCED: at step {step}, {name} was {values[0]}, and is {values[1]} here."
            return "\n".join([found, *self._causes(record, device)])
        last, largest = self.gaps[-1].step, max(gap.size for gap in self.gaps)
        how = f"within {self.tolerance:.1%} (the largest gap is {largest:.1e})" if largest else "bit for bit"
        found = f"Reproduced {how}: {len(self.gaps)} logged values, up to step {last}."
        return found + f" The run logged nothing of step {record.step} itself." * (last < record.step)

    def _causes(self, record: Record, device: torch.device) -> Iterator[str]:
        then = {"device": record.launch.get("device_name"), **record.launch.get("versions", {})}
        now = {"device": device_name(device), **library_versions()}
        if changed := [f"{name} {then[name]}" for name in now if then.get(name) not in (None, now[name])]:
            yield f"The run had {', '.join(changed)}, and this machine does not. That alone changes the round-off."
        if not self.exact:
            yield "Without train.exact, round-off differs between layouts, and grows with each step."
        yield "If the code, the data and the config are as they were, and `lockstep verify` agrees, suspect a device."
