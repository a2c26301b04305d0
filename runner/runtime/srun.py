"""Make the tasks that srun started, one for each GPU, the processes of one run.

SLURM's variables do not say whether a step's tasks are one run or a run each. So each task sends its run folder to the
first task, and gets back the folders of all. In this module, "task" and "step" are SLURM's words.

The tasks meet over a plain socket, and not through torch's `TCPStore`. That would need torch to be imported first,
which takes some nodes far longer than others, and a task that comes late is taken to be absent.
"""

import json
import os
import re
import socket
import time
import zlib
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from runner.runtime import console, environment
from runner.runtime.errors import InputError
from runner.runtime.launcher_folder import FOLDER_VARIABLE

WAIT_SECONDS = 60.0
_MESSAGE_SECONDS = 5.0
_RETRY_SECONDS = 0.1
_LOOPBACK = "127.0.0.1"
_PORTS = range(15000, 29000)  # below torch's default, and those that Linux gives to outgoing connections
# A launcher sets at least one of these. RANK is not enough, since accelerate sets none when it starts a single process.
_LAUNCHER_VARIABLES = ("RANK", "ACCELERATE_MIXED_PRECISION", FOLDER_VARIABLE, environment.JOB_VARIABLE)


class Greeting(NamedTuple):
    """What one of srun's tasks says about itself."""

    step: str
    rank: int
    node: str
    run_dir: str


def is_one_of_several() -> bool:
    """Return whether srun started this process beside others, with no launcher in between."""
    tasks = environment.srun_tasks()
    if tasks <= 1:
        return False
    if any(name in os.environ for name in _LAUNCHER_VARIABLES):
        return False
    return os.environ.get("WORLD_SIZE", str(tasks)) == str(tasks)


def first_task() -> tuple[str, int]:
    """Return the address and the port at which the first task listens."""
    address = os.environ.get("MASTER_ADDR") or _first_node()
    port = os.environ.get("MASTER_PORT")
    if not port:
        return address, _PORTS[zlib.crc32(_step_id().encode()) % len(_PORTS)]
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"MASTER_PORT is {port}, which is no port. Give a number from 1 to 65535, or unset it.")
    return address, int(port)


def _first_node() -> str:
    """Return the name of the step's first node, or the loopback address if the step has only one node."""
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    without_ranges = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes)  # gpu[03-05,09],big1 gives gpu03,big1
    first = without_ranges.partition(",")[0]
    return _LOOPBACK if first == nodes else first


def _step_id() -> str:
    return f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"


def join(run_dir: str) -> None:
    """Set the variables that torchrun would, if all the step's tasks name this run folder. Collective.

    A task that shares its folder with no other trains alone. A folder that only some tasks share is refused.

    Args:
        run_dir: Empty if the config cannot be read. The task still takes part, so that none waits for it.
    """
    tasks = environment.srun_tasks()
    address, port = first_task()
    this_task = Greeting(
        step=_step_id(),
        rank=int(os.environ["SLURM_PROCID"]),
        node=os.environ.get("SLURM_NODEID", "0"),
        run_dir=run_dir,
    )
    try:
        if this_task.rank == 0:
            present = _collect_greetings(this_task, address, port)
        else:
            present = _greet_first_task(this_task, address, port)
        why_absent = f"only {len(present)} of them came within {WAIT_SECONDS:.0f} s"
    except OSError as error:
        present = [this_task]
        why_absent = error.strerror or str(error)

    same_folder = [task for task in present if task.run_dir == run_dir]
    if len(same_folder) == tasks:
        same_node = [task for task in present if task.node == this_task.node]
        _set_torchrun_variables(this_task.rank, len(same_node), address, port)
        return

    is_folder_shared = len(same_folder) > 1 and run_dir != ""
    if len(present) < tasks:
        absence = f"srun's {tasks} tasks did not meet at {address}:{port} ({why_absent})"
        way_out = "For one run, start it in every task, with a MASTER_ADDR and a MASTER_PORT that all can reach."
        if is_folder_shared:
            raise InputError(f"{absence}. {way_out}")
        console.warn(f"{absence}, so task {this_task.rank} trains alone. {way_out} For a run each, set WORLD_SIZE=1.")
    elif is_folder_shared:
        other = next(task for task in present if task.run_dir != run_dir)
        cause = f"names {other.run_dir}" if other.run_dir else "cannot read its config"
        raise InputError(
            f"{len(same_folder)} of srun's {tasks} tasks name {run_dir}, but task {other.rank} {cause}. "
            "Give all the same config and run_dir, or each a run_dir of its own."
        )


def _set_torchrun_variables(rank: int, tasks_on_node: int, address: str, port: int) -> None:
    os.environ["RANK"] = str(rank)
    os.environ["WORLD_SIZE"] = str(environment.srun_tasks())
    os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
    os.environ["LOCAL_WORLD_SIZE"] = str(tasks_on_node)
    os.environ["MASTER_ADDR"] = address
    os.environ["MASTER_PORT"] = str(port)
    os.environ[environment.SRUN_VARIABLE] = "1"

    cpus = os.environ.get("SLURM_CPUS_ON_NODE")
    if cpus:  # not every cluster sets the affinity
        threads = max(1, int(cpus) // tasks_on_node)
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))


def _collect_greetings(this_task: Greeting, address: str, port: int) -> list[Greeting]:
    """As the first task, listen until all tasks have greeted or the time is up, and send each the whole list."""
    tasks = environment.srun_tasks()
    deadline = time.monotonic() + WAIT_SECONDS
    by_rank = {this_task.rank: this_task}
    waiting = []
    with ExitStack() as connections:
        # The server is closed before the answers go out, since the tasks next look for torch's store at this port.
        with _create_server(address, port, backlog=tasks) as server:
            console.say(f"Waiting for srun's {tasks} tasks at {address}:{port}.")
            while len(by_rank) < tasks:
                seconds_left = deadline - time.monotonic()
                if seconds_left <= 0:
                    break
                server.settimeout(seconds_left)
                try:
                    connection, _ = server.accept()
                    connections.enter_context(connection)
                    connection.settimeout(_MESSAGE_SECONDS)
                    greeting = Greeting(*_receive(connection))
                except (TimeoutError, ConnectionError, ValueError, TypeError):  # nobody came, or no task
                    continue
                if greeting.step == this_task.step:
                    by_rank[greeting.rank] = greeting
                    waiting.append(connection)
                else:  # a task of another job with the same MASTER_PORT
                    connection.close()

        greetings = list(by_rank.values())
        answer = _encode(greetings)
        for connection in waiting:
            with suppress(OSError):
                connection.sendall(answer)
    return greetings


def _create_server(address: str, port: int, backlog: int) -> socket.socket:
    """Listen on loopback if all tasks are on this node, and else on every interface."""
    if address == _LOOPBACK:
        return socket.create_server((_LOOPBACK, port), backlog=backlog)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), backlog=backlog, family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port), backlog=backlog)


def _greet_first_task(this_task: Greeting, address: str, port: int) -> list[Greeting]:
    """Send this task's greeting to the first task, and return the list of greetings that it answers with."""
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        try:
            with socket.create_connection((address, port), _MESSAGE_SECONDS) as connection:
                connection.settimeout(WAIT_SECONDS + 2 * _MESSAGE_SECONDS)
                connection.sendall(_encode(this_task))
                return [Greeting(*fields) for fields in _receive(connection)]
        except (OSError, ValueError, TypeError):  # the first task may not be listening yet
            time.sleep(_RETRY_SECONDS)
    raise TimeoutError(f"task 0 did not answer within {WAIT_SECONDS:.0f} s")


def _encode(message: Greeting | list[Greeting]) -> bytes:
    """Return a message as one line of JSON."""
    return f"{json.dumps(message)}\n".encode()


def _receive(connection: socket.socket) -> Any:
    """Read one line of JSON."""
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline())
