"""`lockstep rewind`: a run goes back to one of its checkpoints, and the next launch goes on from there."""

from contextlib import suppress
from pathlib import Path

from runner.checkpoint import manifest
from runner.checkpoint.attempts import Attempts
from runner.checkpoint.lineage import Lineage
from runner.checkpoint.manifest import Damaged
from runner.checkpoint.restore import choose_or_fetch
from runner.cli.commands.status import best_of
from runner.cli.launcher import slurm
from runner.config.load import write_recorded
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
        path = choose_or_fetch(folder, which)
        step = next((step for step in folder.checkpoint_steps() if folder.checkpoint(step).samefile(path)), None)
        if step is None:
            raise InputError(f"{path} is not one of this run's steps. To go on from it, name it in train.resume.")
        own_files.adopt(folder)
        _take_config_back(folder, step)
        summary = folder.read_summary()
        if summary and summary.get("step") != step:
            summary |= {"metrics": {}, "fingerprint": manifest.fingerprint(path), "fingerprint_step": step}
        if summary:
            folder.write_summary(summary | {"status": "interrupted", "step": step, "best": best_of(folder, step)})
        Attempts(folder).go_back_to(step)
    finally:
        lock.release()
    return step


def _take_config_back(folder: RunFolder, step: int) -> None:
    """Undo in config.yaml the changes that were allowed after `step`, since `eval` and `export` go by that file."""
    with suppress(Damaged):
        newest = Lineage.of(folder.checkpoint(folder.checkpoint_steps()[-1]))
        sections = {
            key.partition(".")[0] for launch in newest.launches if launch.step >= step for key in launch.changed
        }
        if sections:
            earlier = Lineage.of(folder.checkpoint(step)).config
            write_recorded(newest.config | {name: earlier[name] for name in sections}, folder.config)
