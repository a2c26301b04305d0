"""`lockstep plan`: whether a run fits its GPUs."""

import re
from collections.abc import Sequence
from contextlib import closing

from runner.cli.commands.check import load_with_code_check
from runner.config.problems import job_processes
from runner.runtime.errors import Exit, InputError

_SIZE = re.compile(r"(?P<number>[0-9]{1,9}(?:\.[0-9]+)?) ?(?P<unit>[MGT])(?:i?B)?", re.IGNORECASE)
_UNIT_BYTES = {"M": 1024**2, "G": 1024**3, "T": 1024**4}


def plan(source: str, overrides: Sequence[str], processes: int | None, memory: str) -> Exit:
    """Trace a step in this process, as one rank of `processes`, and report whether it fits in `memory`."""
    memory_bytes = _parse_memory(memory)
    config = load_with_code_check(source, overrides)
    from runner.tools.plan.planner import Planner

    with closing(Planner(config, processes or job_processes(config)[0])) as planner:
        fits = planner.report(memory_bytes)
    return Exit.DONE if fits else Exit.FAILED


def _parse_memory(memory: str) -> int:
    """Return the bytes in a size such as 80G."""
    size = _SIZE.fullmatch(memory)
    if not size or float(size["number"]) == 0:
        raise InputError(f"--memory is {memory}. Give each GPU's with its unit, such as 80G or 512M.")
    return int(float(size["number"]) * _UNIT_BYTES[size["unit"].upper()])
