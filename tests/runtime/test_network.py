"""gloo between two machines: network namespaces joined by a cable, whose host names resolve to loopback."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from runner.runtime.network import choose_gloo_interface
from tests.support import toys
from tests.support.commands import LOCKSTEP, end_family, run
from tests.support.runs import RUN, assert_close, weights, written

MACHINE = """
set -e
hostname node$1
mount --bind hosts$1 /etc/hosts
ip link set lo up
echo ready
read -r
"""


@pytest.fixture
def machines(monkeypatch):
    """For each machine, the words that run a command on it. Neither can reach anything but the other."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin:/sbin")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    if os.geteuid() or not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        reason = "network namespaces need root and iproute2"
        (pytest.fail if os.environ.get("LOCKSTEP_REQUIRE_SLURM") else pytest.skip)(reason)
    with contextlib.ExitStack() as stack:
        pids = []
        for own, other in [(1, 2), (2, 1)]:
            Path(f"hosts{own}").write_text(f"127.0.0.1 localhost\n127.0.1.1 node{own}\n10.9.0.{other} node{other}\n")
            command = ["unshare", "--net", "--mount", "--uts", "bash", "-c", MACHINE, "bash", str(own)]
            holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline() == b"ready\n"
            pids.append(holder.pid)
        enter = [["nsenter", f"--target={pid}", "--net", "--mount", "--uts", f"--wd={Path.cwd()}"] for pid in pids]
        for name, network in [("other", "10.8.0"), ("fast", "10.9.0")]:
            run(*enter[0], "ip", "link", "add", f"{name}1", "type", "veth", "peer", f"{name}2", "netns", pids[1])
            for number, on in enumerate(enter, 1):
                run(*on, "ip", "address", "add", f"{network}.{number}/24", "dev", f"{name}{number}")
                run(*on, "ip", "link", "set", f"{name}{number}", "up")
        yield enter


def on_both(machines, command):
    """The output of `command(rank)` on each machine."""
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, on in enumerate(machines):
            processes.append(subprocess.Popen([*on, *command(rank)], stdout=subprocess.PIPE, text=True))
            stack.callback(end_family, processes[-1])
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs


def test_a_run_spans_machines_whose_names_resolve_to_loopback(machines):
    flags = [written(toys.language()), "--machines=2", "--address=node1", "--processes=1"]
    on_both(machines, lambda rank: [LOCKSTEP, "run", *flags, f"--machine-rank={rank}"])
    assert_close(weights(RUN), toys.plain_language()[0].state_dict())


@pytest.mark.parametrize(("first", "last", "name"), [("10.8.0.1", "10.8.0.2", "other"), ("node1", "10.9.0.2", "fast")])
def test_the_interface_is_the_one_on_the_route(machines, first, last, name):
    program = (
        "import os; from runner.runtime.network import choose_gloo_interface\n"
        f"choose_gloo_interface(lambda own: {last!r}); print(os.environ['GLOO_SOCKET_IFNAME'])"
    )
    outputs = on_both(machines, lambda rank: ["env", f"MASTER_ADDR={first}", sys.executable, "-c", program])
    assert outputs == [f"{name}1\n", f"{name}2\n"]


def test_the_users_interface_stays_and_the_others_are_still_told(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    told = []
    choose_gloo_interface(lambda own: told.append(own) or own)
    assert (os.environ["GLOO_SOCKET_IFNAME"], told) == ("ib0", ["127.0.0.1"])
