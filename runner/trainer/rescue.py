"""After a fault, the processes that are left find its cause, and save the last whole step.

They use no collective, only notes in the run folder. The first to notice the fault leads:

1. Each process says that it is `here` and what it saw, and then which `state` it holds.
2. The leader chooses the processes that hold the newest whole copy, and names them in the `plan`.
3. Each of those writes its part, and lists its `files`.
4. The leader commits the checkpoint, records the cause, and gives all the `outcome`.

A process takes part from its training thread, or from the watchdog's if that one is stuck.
"""

import secrets
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import psutil
import torch
from torch import Tensor

from runner.checkpoint import manifest
from runner.checkpoint.format import Contents
from runner.checkpoint.shards import Shard
from runner.checkpoint.store import CheckpointStore
from runner.distributed.fingerprint import MODULUS, hash_of
from runner.runtime.errors import OtherProcessFailed
from runner.runtime.fault_folder import FaultFolder, Peer, remove_notes
from runner.runtime.launcher_folder import LauncherFolder
from runner.runtime.run_folder import write_atomically
from runner.trainer import fault_cause
from runner.trainer.checkpointer import Checkpointer
from runner.trainer.marks import Mark, Marks, NoWholeState

ALARM = "alarm"  # the note that the leader claims
_ROLL_CALL_SECONDS = 8.0  # SLURM and elastic kill what is left of a run after 30
_WRITING_SECONDS = 4.0  # for a save that is under way, which may be waiting for a process that is lost
_NO_COPY = "the processes that are left hold no whole copy of the state"

Note = dict[str, Any]


class Rescue:
    """One process's part in saving a run that has failed.

    Attributes:
        notes: Where the processes talk, once `begin` has been called.
        peers: All processes, by rank.
        neighbours: The ranks that this process can look up in its operating system, its own among them.
        outcome: The leader's last note, once this process has taken part.
    """

    def __init__(self, marks: Marks, checkpointer: Checkpointer, patience: float) -> None:
        self.notes: FaultFolder | None = None
        self.peers: list[Peer] = []
        self.neighbours: list[int] = []
        self.outcome: Note | None = None
        self.is_training_over = False  # whether the training thread has left the loop
        self._marks = marks
        self._checkpointer = checkpointer
        self._state = checkpointer.state
        self._world = checkpointer.state.world
        self._folder = checkpointer.folder
        self._patience = patience
        self._lock = threading.Lock()
        self._training_thread = threading.get_ident()
        self._about: dict[str, Any] = {}
        self._parts_of_main: list[str] = []

    def begin(self) -> None:
        """Learn who the others are, and what only rank zero knows. Collective."""
        world = self._world
        if world.is_main:
            remove_notes(self._folder)
        launcher = LauncherFolder.inherited()
        if launcher:
            launcher.note_run(self._folder.path)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        name = world.broadcast(name)
        self.note_about()
        self.peers = world.gather(Peer.this_process())
        host = self.peers[world.rank].host
        self.neighbours = [
            rank for rank, peer in enumerate(self.peers) if peer.host == host and peer.state() != "ended"
        ]
        self.notes = FaultFolder(self._folder, name)

    def note_about(self) -> None:
        """Learn what rank zero's checkpoints say of this launch. Collective."""
        self._about = self._world.broadcast(self._checkpointer.about)

    def note_parts(self) -> None:
        """Learn which state rank zero keeps, once `before_run` has had its turn to add some. Collective."""
        self._parts_of_main = self._world.broadcast(list(self._state.parts))

    def end(self) -> None:
        """Tidy up after a launch that has had no fault."""
        if self._world.is_main:
            remove_notes(self._folder)

    def after_error(self, error: Exception) -> None:
        """Take part from the training thread, and say what became of the run.

        It raises `OtherProcessFailed` if the error only follows from another process's fault.
        """
        self.is_training_over = True
        is_secondary = self._world.size > 1 and fault_cause.is_secondary(error)
        outcome = self.take_part({} if is_secondary else {"error": fault_cause.describe_error(error)})
        if not outcome:
            return
        if is_secondary and outcome["kind"] != "unknown":
            is_told_elsewhere = outcome["kind"] == "error"
            raise OtherProcessFailed(f"{outcome['cause']} {outcome['result']}", is_told_elsewhere) from None
        if outcome["ranks"][:1] in ([], [self._world.rank]):
            with suppress(OSError):
                print(outcome["result"], file=sys.stderr, flush=True)

    def take_part(self, seen: Note) -> Note:
        """Go through the steps above, at most once, and return the outcome. It is empty if the leader was lost too.

        Args:
            seen: What this process knows of the cause, in the terms of `fault_cause`.
        """
        with self._lock:
            if self.outcome is None:
                self.outcome = {}
                # A GPU's own stream may be stuck for good in a collective.
                stream = torch.cuda.Stream(self._world.device) if self._world.device.type == "cuda" else None
                with suppress(OSError), torch.cuda.stream(stream) if stream else nullcontext(), torch.no_grad():
                    self.outcome = self._take_part(seen) if self.notes else {}
                    self._let_launcher_see_the_dead()
            return self.outcome

    def end_stopped_neighbours(self) -> None:
        """Kill this machine's processes of the run that are stopped, for which its launcher would wait."""
        launcher = LauncherFolder.inherited()
        for rank in self.neighbours:
            peer = self.peers[rank]
            with suppress(OSError, psutil.Error):
                if peer.state() == "stopped":
                    if launcher:
                        launcher.note_ended_on_purpose(peer.pid)
                    psutil.Process(peer.pid).kill()

    # Every process

    def _take_part(self, seen: Note) -> Note:
        notes = self.notes
        assert notes
        rank = self._world.rank
        is_leader = notes.claim(ALARM)
        if is_leader:
            notes.write("leader", rank=rank)
        stack = traceback.extract_stack(sys._current_frames()[self._training_thread])
        notes.write(f"here-{rank}", **self._observations(stack), **seen)
        mark = self._offer_state()

        if is_leader:
            reports, plan = self._make_plan()
        else:
            plan = self._wait_for_leader("plan")
        if not plan:
            return {}
        if plan["wants_stacks"]:
            notes.stacks.mkdir(parents=True, exist_ok=True)
            heading = f"Rank {rank} on {self.peers[rank].host}\n"
            write_atomically(notes.stacks / f"rank-{rank}.txt", heading + "".join(stack.format()))
        if mark and rank in plan["writers"]:
            self._write_part(mark, plan)
        else:
            notes.write(f"files-{rank}")
        return self._conclude(reports, plan) if is_leader else self._wait_for_leader("outcome")

    def _let_launcher_see_the_dead(self) -> None:
        """Wait until the launcher has reaped this machine's dead. It tells only of the first exit that it sees."""
        if LauncherFolder.inherited():
            dead = [self.peers[rank].pid for rank in self.neighbours if self.peers[rank].state() == "ended"]
            deadline = time.monotonic() + _ROLL_CALL_SECONDS
            while any(map(psutil.pid_exists, dead)) and time.monotonic() < deadline:
                time.sleep(0.02)

    def _observations(self, stack: traceback.StackSummary) -> Note:
        states = {rank: self.peers[rank].state() for rank in self.neighbours}
        return {
            "step": self._state.progress.step,
            "waiting": fault_cause.is_waiting(stack),
            "ended": [rank for rank, state in states.items() if state == "ended"],
            "stopped": [rank for rank, state in states.items() if state == "stopped"],
        }

    def _offer_state(self) -> Mark | None:
        """Say which state this process holds, and return its mark."""
        assert self.notes
        name = f"state-{self._world.rank}"
        try:
            mark = self._marks.halt()
            parts = list(self._state.engine.sharding.local_parts())
            replicated = hash_of((key, part.cpu(), 0) for key, part, start in parts if start is None)
            sharded = hash_of((key, part.cpu(), start) for key, part, start in parts if start is not None)
        except Exception as error:
            self.notes.write(name, why_not=_reason(error))
            return None
        lacks = [part for part in self._parts_of_main if part not in self._state.parts]
        writing = self._checkpointer.unfinished_to_keep(_WRITING_SECONDS if self._world.size > 1 else self._patience)
        hashes = {"replicated": replicated, "sharded": sharded}
        self.notes.write(name, position=mark.position, lacks=lacks, writing=writing, **hashes)
        return mark

    def _write_part(self, mark: Mark, plan: Note) -> None:
        assert self.notes
        store = CheckpointStore(self._folder)
        partial = store.partial(plan["step"], plan["token"])
        writers: list[int] = plan["writers"]
        file_bytes = self._checkpointer.settings.shard_mb * 2**20
        try:
            entries = self._marks.entries(mark, self._about | {"fingerprint": plan["fingerprint"]})
            shards = {name: value for name, value in entries if isinstance(value, Shard)}
            is_large = sum(shard.whole_bytes for shard in shards.values()) > file_bytes
            place = writers.index(self._world.rank)
            contents = Contents(entries, place, len(writers), file_bytes, share_copies=is_large and len(writers) > 1)
            for name, tensor in contents.tensors.items():
                _check_finite(name, tensor, may_be_infinite=name not in shards)
            store.make_room(partial)
            files = contents.write(partial)
            self._marks.check(mark)  # the training thread, or the device, may have gone on meanwhile
        except Exception as error:
            self.notes.write(f"files-{self._world.rank}", why_not=_reason(error))
        else:
            self.notes.write(f"files-{self._world.rank}", files=files)

    def _wait_for_leader(self, name: str) -> Note:
        assert self.notes
        (leader,) = self.notes.wait_for(["leader"], _ROLL_CALL_SECONDS, lambda _: False)
        return self._wait_for(name, [leader["rank"]], self._patience, numbered=False)[0] if leader else {}

    def _wait_for(self, name: str, ranks: Sequence[int], seconds: float, numbered: bool = True) -> list[Note]:
        """Return these ranks' notes of this name. None is waited for that is known to have ended or to be stopped."""
        assert self.notes
        names = [f"{name}-{rank}" if numbered else name for rank in ranks]

        def is_gone(index: int) -> bool:
            rank = ranks[index]
            return rank in self.neighbours and self.peers[rank].state() != "running"

        return self.notes.wait_for(names, seconds, is_gone)

    # The leader

    def _make_plan(self) -> tuple[dict[int, Note], Note]:
        """Return the notes of the processes that are here, by rank, and the plan."""
        assert self.notes
        answers = self._wait_for("here", range(self._world.size), _ROLL_CALL_SECONDS)
        reports = {rank: note for rank, note in enumerate(answers) if note}
        states = dict(zip(reports, self._wait_for("state", list(reports), self._patience), strict=True))
        plan: Note = {"writers": [], "wants_stacks": any("hang" in note for note in reports.values())}
        try:
            plan |= self._choose_writers(states)
        except NoWholeState as error:
            plan["why_not"] = str(error)
        self.notes.write("plan", **plan)
        return reports, plan

    def _choose_writers(self, states: dict[int, Note]) -> Note:
        """Return the part of the plan that says who writes which step. Raise if nobody can."""
        size = self._state.engine.sharding.copy_size
        copies: dict[int, list[Note]] = {}  # each whole copy's states, by its first rank
        for first in range(0, self._world.size, size):
            group = [states.get(rank, {}) for rank in range(first, first + size)]
            if all("position" in state and state["position"] == group[0]["position"] for state in group):
                copies[first] = group
        if not copies:
            reasons = [state["why_not"] for state in states.values() if "why_not" in state]
            raise NoWholeState(reasons[0] if reasons else _NO_COPY)
        complete = [group for group in copies.values() if not group[0]["lacks"]]
        if not complete:
            raise NoWholeState(f"rank 0 alone kept {next(iter(copies.values()))[0]['lacks'][0]}")

        position = max(group[0]["position"] for group in complete)
        newest = {first: group for first, group in copies.items() if group[0]["position"] == position}
        fingerprints = [
            (state["replicated"] + sum(member["sharded"] for member in group)) % MODULUS
            for group in newest.values()
            for state in group
        ]
        writers = [rank for first in newest for rank in range(first, first + size)]
        if len(set(fingerprints)) > 1:
            if self._checkpointer.fingerprints.replicas_agree:  # else the run has accepted a small gap
                raise NoWholeState("the processes' copies of the weights differ")
            writers = writers[:size]
        step = position[0]
        saved = self._folder.checkpoint_steps()
        if step <= max(saved, default=0):
            return {}
        for state in states.values():  # going on from a later step would never make that one again
            if state.get("writing") not in (None, step, *saved):
                raise NoWholeState(f"the checkpoint of step {state['writing']}, which is to be kept, was not yet whole")
        return {
            "writers": writers,
            "step": step,
            "token": secrets.token_hex(4),
            "fingerprint": f"{fingerprints[0]:016x}",
        }

    def _conclude(self, reports: dict[int, Note], plan: Note) -> Note:
        assert self.notes
        written = dict(zip(reports, self._wait_for("files", list(reports), self._patience), strict=True))
        why_not = plan.get("why_not")
        if plan["writers"]:
            try:
                self._commit(plan, [written[rank] for rank in plan["writers"]])
            except (NoWholeState, OSError) as error:
                why_not = _reason(error)

        saved = max(self._folder.checkpoint_steps(), default=0)
        place = f"its checkpoint of step {saved}" if saved else "its start"
        result = f"The run goes on from {place}."
        if why_not:
            result = f"No later step could be saved, since {why_not}. The run goes back to {place}."
        elif plan["writers"]:
            result = f"Step {saved} has been saved, and the run goes on from there."
        cause = fault_cause.find(reports, [peer.host for peer in self.peers], self.notes.stacks)
        self._folder.record(
            "hang" if plan["wants_stacks"] else "fault",
            step=max(report["step"] for report in reports.values()),
            ranks=cause.ranks,
            hosts=[self.peers[rank].host for rank in cause.ranks],
            message=f"{cause.text} {result}",
            checkpoint=saved,
        )
        outcome = {
            "kind": cause.kind,
            "ranks": cause.ranks,
            "cause": cause.text,
            "result": result,
            "leader": self._world.rank,
        }
        self.notes.write("outcome", **outcome)
        return outcome

    def _commit(self, plan: Note, written: list[Note]) -> None:
        store = CheckpointStore(self._folder)
        step = plan["step"]
        partial = store.partial(step, plan["token"])
        try:
            files: manifest.Files = {}
            for note in written:
                if "files" not in note:
                    raise NoWholeState(note.get("why_not", "a process was lost as it wrote"))
                files.update(note["files"])
            store.finish(step, partial, files, self._checkpointer.settings.keep_every_steps)
        finally:
            store.discard(partial)


def _check_finite(name: str, tensor: Tensor, may_be_infinite: bool) -> None:
    """Raise for a weight or an optimizer's state that is not finite, and for a NaN in a buffer, which may be a mask."""
    if name.startswith("state/") or not (tensor.is_floating_point() or tensor.is_complex()) or tensor.itemsize == 1:
        return
    values = tensor.detach().cpu()
    if values.isnan().any() if may_be_infinite else not values.isfinite().all():
        raise NoWholeState(f"{name} is not finite")


def _reason(error: Exception) -> str:
    """Return why a state is not saved, as a part of a sentence."""
    if isinstance(error, NoWholeState):
        return str(error)
    return f"saving raised {fault_cause.describe_error(error)}"
