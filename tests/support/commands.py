"""Running the real commands, and waiting for what they do."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
LOCKSTEP = str(Path(sys.executable).with_name("lockstep"))
ACCELERATE = sys.executable, "-m", "accelerate.commands.launch", "--main_process_port=0"


def run(*command, code=0, **options):
    """The command's output, both streams in the order in which they were written."""
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=400, **options
    )
    assert done.returncode == code, done.stdout
    return done.stdout


def lockstep(*arguments, **options):
    return run(LOCKSTEP, *arguments, **options)


def accelerate(*arguments, **options):
    return run(*ACCELERATE, *arguments, **options)


@contextlib.contextmanager
def started(*arguments, **options):
    command = [LOCKSTEP, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    try:
        yield process
    finally:
        end_family(process)


def ranks_of(launcher):
    """The training processes under a `lockstep run`, by rank."""
    with contextlib.suppress(psutil.Error, KeyError):
        ranks = [rank for agent in psutil.Process(launcher.pid).children() for rank in agent.children()]
        return sorted(ranks, key=lambda process: int(process.environ()["RANK"]))
    return []


def end_family(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value
