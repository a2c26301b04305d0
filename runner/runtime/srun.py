"""Tasks that srun started, one for each GPU, as the processes of one run.

SLURM's variables do not say whether a step's tasks are one run or a run each. So each task tells the first its run
folder, and hears all the others'. That comes before torch is imported, which takes some nodes far longer than others.
"""

import json
import os
import re
import socket
import time
import zlib
from contextlib import ExitStack, suppress
from typing import NamedTuple

from runner.runtime import console, environment
from runner.runtime.errors import InputError
from runner.runtime.launcher_folder import FOLDER_VARIABLE

WAIT_SECONDS = 60.0
_MESSAGE_SECONDS = 5.0
_LOOPBACK = "127.0.0.1"
_PORTS = range(15000, 29000)  # below torch's default, and those that Linux gives to outgoing connections
# accelerate sets no RANK when it starts a single process.
_OF_A_LAUNCHER = ("RANK", "ACCELERATE_MIXED_PRECISION", FOLDER_VARIABLE, environment.JOB_VARIABLE)


class Greeting(NamedTuple):
    """What one of srun's tasks says about itself."""

    step: str
    rank: int
    node: str
    run_dir: str


def is_one_of_several() -> bool:
    """Whether srun started this process beside others, with no launcher in between."""
    tasks = environment.srun_tasks()
    is_launched = any(name in os.environ for name in _OF_A_LAUNCHER)
    return tasks > 1 and not is_launched and os.environ.get("WORLD_SIZE", str(tasks)) == str(tasks)


def first_task() -> tuple[str, int]:
    """The address and the port at which the first task listens."""
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    first, *others = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")  # gpu[03-05,09],big1 gives gpu03,big1
    address = first if others or first != nodes else _LOOPBACK
    port = os.environ.get("MASTER_PORT") or str(_PORTS[zlib.crc32(_step().encode()) % len(_PORTS)])
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"MASTER_PORT is {port}, which is no port. Give a number from 1 to 65535, or unset it.")
    return os.environ.get("MASTER_ADDR") or address, int(port)


def join(run_dir: str) -> None:
    """Set the variables that torchrun would, if all the step's tasks name this run folder. Collective.

    Args:
        run_dir: Empty if the config cannot be read. The task still takes part, so that none waits for it.
    """
    tasks, (address, port) = environment.srun_tasks(), first_task()
    own = Greeting(_step(), int(os.environ["SLURM_PROCID"]), os.environ.get("SLURM_NODEID", "0"), run_dir)
    try:
        met = _listen(own, address, port) if own.rank == 0 else _call(own, address, port)
        trouble = f"only {len(met)} of them came within {WAIT_SECONDS:.0f} s"
    except OSError as error:
        met, trouble = [own], error.strerror or str(error)
    sharing = [each for each in met if each.run_dir == run_dir]
    absence = f"srun's {tasks} tasks did not meet at {address}:{port} ({trouble})"
    way_out = "For one run, start it in every task, with a MASTER_ADDR and a MASTER_PORT that all can reach."
    if len(sharing) == tasks:
        _export(own, sum(each.node == own.node for each in met), address, port)
    elif len(sharing) > 1 and run_dir:
        if len(met) < tasks:
            raise InputError(f"{absence}. {way_out}")
        other = next(each for each in met if each.run_dir != run_dir)
        cause = f"names {other.run_dir}" if other.run_dir else "cannot read its config"
        raise InputError(
            f"{len(sharing)} of srun's {tasks} tasks name {run_dir}, but task {other.rank} {cause}. "
            "Give all the same config and run_dir, or each a run_dir of its own."
        )
    elif len(met) < tasks:
        console.warn(f"{absence}, so task {own.rank} trains alone. {way_out} For a run each, set WORLD_SIZE=1.")


def _export(own: Greeting, neighbours: int, address: str, port: int) -> None:
    variables = {
        "RANK": own.rank,
        "WORLD_SIZE": environment.srun_tasks(),
        "LOCAL_RANK": os.environ["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": neighbours,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        environment.SRUN_VARIABLE: 1,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    if cpus := os.environ.get("SLURM_CPUS_ON_NODE"):  # not every cluster sets the affinity
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, int(cpus) // neighbours)))


def _step() -> str:
    return f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"


def _listen(own: Greeting, address: str, port: int) -> list[Greeting]:
    """Collect the greetings until all have come or the time is up, and send the list to each caller."""
    tasks, deadline = environment.srun_tasks(), time.monotonic() + WAIT_SECONDS
    met, callers = {own.rank: own}, []
    is_dual = address != _LOOPBACK and socket.has_dualstack_ipv6()
    place, family = (address if address == _LOOPBACK else "", port), socket.AF_INET6 if is_dual else socket.AF_INET
    with ExitStack() as stack:
        # Closed before the answers go out, since the callers next look for torch's store at this port.
        with socket.create_server(place, family=family, backlog=tasks, dualstack_ipv6=is_dual) as server:
            console.say(f"Waiting for srun's {tasks} tasks at {address}:{port}.")
            while len(met) < tasks and (left := deadline - time.monotonic()) > 0:
                server.settimeout(left)
                with suppress(TimeoutError, ConnectionError, ValueError, TypeError):
                    caller = stack.enter_context(server.accept()[0])
                    caller.settimeout(_MESSAGE_SECONDS)
                    greeting = Greeting(*json.loads(_read_line(caller)))
                    if greeting.step == own.step:
                        met[greeting.rank] = greeting
                        callers.append(caller)
                    else:  # of another job with the same MASTER_PORT
                        caller.close()
        answer = f"{json.dumps(list(met.values()))}\n".encode()
        for caller in callers:
            with suppress(OSError):
                caller.sendall(answer)
    return list(met.values())


def _call(own: Greeting, address: str, port: int) -> list[Greeting]:
    """Greet the first task, which may not be listening yet, and return its list."""
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        with (
            suppress(OSError, ValueError, TypeError),
            socket.create_connection((address, port), _MESSAGE_SECONDS) as first,
        ):
            first.settimeout(WAIT_SECONDS + 2 * _MESSAGE_SECONDS)
            first.sendall(f"{json.dumps(own)}\n".encode())
            return [Greeting(*each) for each in json.loads(_read_line(first))]
        time.sleep(0.1)
    raise TimeoutError(f"task 0 did not answer within {WAIT_SECONDS:.0f} s")


def _read_line(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.readline()
