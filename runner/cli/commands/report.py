"""`lockstep report`: write one HTML page about one run or several."""

from collections.abc import Sequence
from pathlib import Path

from runner.cli.commands.status import describe, find_all_runs
from runner.cli.report.runs import report
from runner.runtime.errors import InputError
from runner.runtime.own_files import check_own_page
from runner.runtime.run_folder import write_atomically


def write_report(paths: Sequence[Path], output: Path | None, over: Sequence[str] = ()) -> Path:
    """Write the page about the runs in `paths`, and return its file."""
    folders = [run for run in find_all_runs(paths) if run.is_run()]
    if not folders:
        raise InputError("The run is still starting. Try again once it has made a step.")

    if output is None:
        output = paths[0] / "report.html" if len(paths) == 1 else Path("report.html")
    check_own_page(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    page = report(folders, describe(folders), over)
    write_atomically(output, page, sources=[folder.config for folder in folders])
    return output
