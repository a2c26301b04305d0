"""`lockstep report`: write one HTML page about one run or several."""

from collections.abc import Sequence
from pathlib import Path

from runner.cli.commands.status import describe, find_runs
from runner.cli.report.runs import report
from runner.runtime.errors import InputError
from runner.runtime.own_files import check_own_page
from runner.runtime.run_folder import RunFolder, write_atomically


def write_report(paths: Sequence[Path], output: Path | None) -> Path:
    """Write the page about the runs in `paths`, and return its file."""
    folders: list[RunFolder] = []
    for path in paths:
        folders += [run for run in find_runs(path) if run.is_run()]
    if not folders:
        raise InputError("The run is still starting. Try again once it has made a step.")

    if output is None:
        output = paths[0] / "report.html" if len(paths) == 1 else Path("report.html")
    check_own_page(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    page = report(folders, describe(folders))
    write_atomically(output, page, sources=[folder.config for folder in folders])
    return output
