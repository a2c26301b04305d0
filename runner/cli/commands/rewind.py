"""`lockstep rewind`: a run goes back to one of its checkpoints, and the next launch goes on from there."""

from pathlib import Path

from runner.checkpoint import store
from runner.cli.commands.status import best_of
from runner.cli.launcher import slurm
from runner.runtime import own_files
from runner.runtime.errors import InputError
from runner.runtime.lock import RunLock
from runner.runtime.run_folder import RunFolder


def rewind(run_dir: Path, which: str) -> int:
    """Set aside all that came after the checkpoint `which`, and return its step."""
    folder = RunFolder.existing(run_dir)
    if (job := folder.read_job().get("job")) and slurm.states([job]):
        raise InputError(f"{folder.path} is queued or running, as job {job}. End it with `lockstep stop` first.")
    own_files.check_own(folder)
    lock = RunLock(folder)
    try:
        path = store.choose(folder, which)
        step = next((step for step in folder.checkpoint_steps() if folder.checkpoint(step).samefile(path)), None)
        if step is None:
            raise InputError(f"{path} is not one of this run's steps. To go on from it, name it in train.resume.")
        own_files.adopt(folder)
        if summary := folder.read_summary():
            then = {"status": "interrupted", "step": step, "best": best_of(folder, step)}
            folder.write_summary(summary | then | ({} if step == summary.get("step") else {"metrics": {}}))
        store.CheckpointStore(folder).go_back_to(step)
    finally:
        lock.release()
    return step
