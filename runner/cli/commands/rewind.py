"""`lockstep rewind`: a run goes back to one of its checkpoints, and the next launch goes on from there."""

from contextlib import suppress
from pathlib import Path

from runner.checkpoint import manifest
from runner.checkpoint.attempts import Attempts
from runner.checkpoint.lineage import Lineage
from runner.checkpoint.manifest import Damaged
from runner.checkpoint.restore import choose_or_fetch
from runner.cli.commands.status import best_evaluation
from runner.cli.launcher import slurm
from runner.config.load import write_recorded
from runner.runtime import own_files
from runner.runtime.errors import InputError
from runner.runtime.lock import RunLock
from runner.runtime.run_folder import RunFolder


def rewind(run_dir: Path, which: str) -> int:
    """Set aside all that came after the checkpoint `which`, and return its step."""
    folder = RunFolder.existing(run_dir)
    job = folder.read_job().get("job")
    if job and slurm.states([job]):
        raise InputError(f"{folder.path} is queued or running, as job {job}. End it with `lockstep stop` first.")
    own_files.check_own(folder)

    lock = RunLock(folder)
    try:
        checkpoint = choose_or_fetch(folder, which)
        step = _step_of(folder, checkpoint)
        own_files.adopt(folder)
        _rewind_config(folder, step)
        _rewind_summary(folder, checkpoint, step)
        Attempts(folder).go_back_to(step)
    finally:
        lock.release()
    return step


def _step_of(folder: RunFolder, checkpoint: Path) -> int:
    for step in folder.checkpoint_steps():
        if folder.checkpoint(step).samefile(checkpoint):
            return step
    raise InputError(f"{checkpoint} is not one of this run's steps. To go on from it, name it in train.resume.")


def _rewind_config(folder: RunFolder, step: int) -> None:
    """Undo in config.yaml the changes that were allowed after `step`, since `eval` and `export` go by that file."""
    with suppress(Damaged):
        newest = Lineage.of(folder.checkpoint(folder.checkpoint_steps()[-1]))
        changed_sections: set[str] = set()
        for launch in newest.launches:
            if launch.step >= step:
                changed_sections.update(key.partition(".")[0] for key in launch.changed)
        if not changed_sections:
            return

        earlier_config = Lineage.of(folder.checkpoint(step)).config
        restored = {section: earlier_config[section] for section in changed_sections}
        write_recorded(newest.config | restored, folder.config)


def _rewind_summary(folder: RunFolder, checkpoint: Path, step: int) -> None:
    """Make summary.json say that the run was interrupted at `step`."""
    summary = folder.read_summary()
    if not summary:
        return
    if summary.get("step") != step:
        summary.update(metrics={}, fingerprint=manifest.fingerprint(checkpoint), fingerprint_step=step)
    summary.update(status="interrupted", step=step, best=best_evaluation(folder, step))
    folder.write_summary(summary)
