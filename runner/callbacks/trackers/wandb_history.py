"""Sending each logged line to W&B exactly once, over all of a run's launches.

A resumed run logs some steps again, a killed one may have lost some on the way, and `wandb sync` appends whatever it is
given. So each row carries a position, which says how far the curve has got. A launch sends only what lies beyond the
position that W&B has, and metrics.jsonl fills any gap.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from runner.callbacks.trackers import wandb_internals
from runner.runtime.run_folder import KINDS, kind_of, write_atomically

_POSITION_KEY = "lockstep/sent"
_EARLIER_POSITION_KEY = "lockstep/place"  # in the runs of earlier releases
_KIND_COMBINATIONS = 1 << len(KINDS)


class Position(NamedTuple):
    """How far a curve has been sent. A greater position is further."""

    step: int
    kinds: int  # one bit for each kind of line that this step has sent, since they come in any order

    @classmethod
    def decode(cls, number: int) -> "Position":
        step, kinds = divmod(number, _KIND_COMBINATIONS)
        return cls(step, kinds)

    def encode(self) -> int:
        """Return the position as the one number that is stored."""
        return self.step * _KIND_COMBINATIONS + self.kinds

    def includes(self, step: int, kind_bit: int) -> bool:
        """Return whether the line of that step and kind has been sent."""
        if step == self.step:
            return bool(self.kinds & kind_bit)
        return step < self.step

    def after(self, step: int, kind_bit: int) -> "Position":
        """Return the position once the line of that step and kind has been sent too."""
        if step > self.step:
            return Position(step, kind_bit)
        return Position(self.step, self.kinds | kind_bit)


_NOTHING_SENT = Position.decode(-1)


def _position_of(row: Any) -> Position:
    """Return the position that a row, or W&B's summary of all rows, has reached."""
    position = Position.decode(int(row.get(_POSITION_KEY, _NOTHING_SENT.encode())))
    earlier = row.get(_EARLIER_POSITION_KEY)
    if earlier is None:
        return position
    # This number holds a step and the index of its last kind. The kinds up to that one have been sent.
    step, last_kind = divmod(int(earlier), len(KINDS))
    return max(position, Position(step, 2 ** (last_kind + 1) - 1))


class WandbHistory:
    """The rows of a W&B run, to which one launch adds.

    Online, the server says which position it has, and what this launch sends replaces the offline parts. Offline, the
    position is that of the earlier parts, or the one that the last launch noted in a file.

    Args:
        run: What `wandb.init` returned.
        wandb_dir: The run folder's wandb/.
    """

    def __init__(self, run: Any, wandb_dir: Path) -> None:
        self._run = run
        self._wandb_dir = wandb_dir
        self._note_file = wandb_dir / "place"
        self._is_online = not (run.offline or run.disabled)
        if self._is_online:
            self._start = _position_of(run.summary)
        else:
            self._start = self._position_on_disk()
        self._position = self._start

        run.define_metric("step")
        run.define_metric(_POSITION_KEY, hidden=True)
        run.define_metric("*", step_metric="step")

    def catch_up(self, lines: Iterable[dict[str, Any]], step: int) -> None:
        """Send what W&B lacks of the `lines` up to `step`, at which this launch began."""
        if self._is_online:
            self._replace_offline_parts(step)
            self._write_note(self._position)
        for line in lines:
            self._send_if_new(line)

    def log(self, line: dict[str, Any]) -> None:
        self._send_if_new(line)
        if self._is_online:  # an offline part is read back, and needs no note
            self._write_note(self._position)

    def log_media(self, step: int, media: dict[str, Any]) -> None:
        if step >= self._start.step:
            self._run.log({"step": step, **media})

    def finish(self, exit_code: int) -> None:
        """End the W&B run, and wait until all is sent."""
        if self._is_online:
            # If the server has gone, this process is killed while it waits. Lines are better sent twice than never.
            self._write_note(self._start)
        self._run.finish(exit_code=exit_code)
        self._write_note(self._position)

    def _send_if_new(self, line: dict[str, Any]) -> None:
        first_metric = next((name for name in line if name not in ("step", "epoch")), None)
        if not first_metric:
            return
        kind_bit = 1 << KINDS.index(kind_of(first_metric))
        if self._start.includes(line["step"], kind_bit):
            return
        self._position = self._position.after(line["step"], kind_bit)
        self._run.log(line | {_POSITION_KEY: self._position.encode()})

    def _replace_offline_parts(self, step: int) -> None:
        """Send the offline parts' media up to `step`, and move the parts to where `wandb sync` does not look.

        Their lines are sent from metrics.jsonl.
        """
        replaced_dir = self._wandb_dir / "replaced"
        for part in wandb_internals.parts(self._wandb_dir):
            for row in wandb_internals.rows(part):
                if not self._start.step < row["step"] <= step:
                    continue
                with suppress(OSError):  # the file of a text or an image may be gone
                    media = wandb_internals.media(part, row)
                    if media:
                        self.log_media(row["step"], media)
            replaced_dir.mkdir(exist_ok=True)
            part.rename(replaced_dir / part.name)

    def _position_on_disk(self) -> Position:
        """Return the furthest position in the note and the offline parts. Without a note, online parts count too."""
        noted = self._read_note()
        furthest = _NOTHING_SENT if noted is None else noted
        for part in wandb_internals.parts(self._wandb_dir, online_too=noted is None):
            for row in wandb_internals.rows(part):
                furthest = max(furthest, _position_of(row))
        return furthest

    def _read_note(self) -> Position | None:
        try:
            return Position.decode(int(self._note_file.read_text()))
        except (OSError, ValueError):
            return None

    def _write_note(self, position: Position) -> None:
        if self._run.disabled:
            return
        with suppress(OSError):
            write_atomically(self._note_file, str(position.encode()), durable=False)
