"""Finding the runs in a folder."""

from pathlib import Path

from runner.errors import InputError
from runner.folder import lock
from runner.folder.files import RunFolder

_DEEPEST = 3


def find_runs(path: Path) -> list[RunFolder]:
    def below(folder: Path, depth: int) -> list[RunFolder]:
        run = RunFolder(folder)
        found = [run] if run.is_run() or lock.owner(run) else []
        pattern = "*=*/" if found else "[!.]*/"  # within a run there may still be a sweep of its config
        inside = sorted(folder.glob(pattern)) if depth < _DEEPEST else []
        return found + [run for each in inside for run in below(each, depth + 1)]

    if runs := below(path, 0):
        return runs
    raise InputError(f"There is no run in {path}. Give a run_dir, or a folder that holds some.")
