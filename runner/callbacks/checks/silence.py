"""Finds a process that is stopped or cut off, long before the others' wait for it would count as a hang.

The operating system tells of this machine's processes. Each machine keeps rewriting a note, and watches the next one's.
"""

import time
from contextlib import suppress

from runner.distributed.world import World
from runner.runtime.stopping import has_been_signalled
from runner.trainer.rescue import Rescue

STOPPED_SECONDS = 10.0  # after which a process of this machine that is stopped or gone counts as lost
SILENT_SECONDS = 45.0  # the same for a machine. All its processes may be holding the GIL for a while
_SECONDS_IF_SIGNALLED = 5.0  # for either. SLURM signals a job that has lost a node, and by default kills it 30 s later
_BEAT_SECONDS = 1.0


class Silence:
    """Is called by the watchdog, which says how many seconds have passed. Building it is collective."""

    def __init__(self, rescue: Rescue, world: World) -> None:
        assert rescue.notes
        self._notes = rescue.notes
        self._others_here = [rescue.peers[rank] for rank in rescue.neighbours if rank != world.rank]
        self._machine = rescue.neighbours[0]  # a machine is known by its lowest rank
        machines = sorted(set(world.gather(self._machine)))
        self._watched = machines[(machines.index(self._machine) + 1) % len(machines)]
        self.has_other_machines = len(machines) > 1
        self._since_own_beat = _BEAT_SECONDS
        self._can_write = False
        self._last_note: object = None
        self._stopped_for = 0.0
        self._silent_for = 0.0

    def beat(self, passed: float) -> None:
        """Show the machine that watches this one that it is alive."""
        self._since_own_beat += passed
        if self.has_other_machines and self._since_own_beat >= _BEAT_SECONDS:
            self._since_own_beat = 0.0
            self._can_write = False
            with suppress(OSError):
                self._notes.write(f"beat-{self._machine}", time=time.time())
                self._can_write = True

    def reset(self) -> None:
        """Start counting anew, since the run has made progress."""
        self._stopped_for = 0.0
        self._silent_for = 0.0

    def has_lost_a_process(self, passed: float) -> bool:
        """Return whether a process has been silent for too long. Call it while the run makes no progress."""
        is_any_stopped = any(peer.state() != "running" for peer in self._others_here)
        self._stopped_for = self._stopped_for + passed if is_any_stopped else 0.0
        if self.has_other_machines:
            note = self._notes.read(f"beat-{self._watched}")
            # A full disk, which keeps this machine from writing, silences the others too.
            self._silent_for = self._silent_for + passed if note == self._last_note and self._can_write else 0.0
            self._last_note = note
        if has_been_signalled():
            return max(self._stopped_for, self._silent_for) > _SECONDS_IF_SIGNALLED
        return self._stopped_for > STOPPED_SECONDS or self._silent_for > SILENT_SECONDS
