"""A real two-node SLURM cluster that outlives one command, so that several tests can share it."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.commands import LOCKSTEP, run, wait_until

AWKWARD = "a b'c\"d $(touch gotcha) `touch gotcha` 100%j #x"


def job_in(output):
    return re.search(r"Submitted job (\d+)", output)[1]


class Cluster:
    def __init__(self):
        tools = ("slurmctld", "slurmd", "sbatch", "munged", "ip")
        missing = [tool for tool in tools if not shutil.which(tool, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")]
        if missing or os.geteuid():
            reason = "the SLURM tests need root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2"
            (pytest.fail if os.environ.get("LOCKSTEP_REQUIRE_SLURM") else pytest.skip)(reason)
        command = [Path(__file__).with_name("slurm-sandbox"), "bash", "-c", 'echo "$SLURM_CONF"; read -r']
        self._sandbox = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._config = self._sandbox.stdout.readline().strip()
        assert self._config, "the sandbox did not start"

    def close(self):
        self._sandbox.communicate("\n", timeout=60)

    def run(self, *command, variables=(), **options):
        inside = f"/proc/{self._sandbox.pid}/ns"
        enter = ["nsenter", f"--net={inside}/net", f"--mount={inside}/mnt", f"--pid={inside}/pid_for_children"]
        environment = os.environ | {"SLURM_CONF": self._config} | dict(variables)
        return run(*enter, f"--wd={Path.cwd()}", *command, env=environment, **options)

    def lockstep(self, *arguments, **options):
        return self.run(LOCKSTEP, *arguments, **options)

    def submit(self, *arguments):
        return job_in(self.lockstep("submit", *arguments))

    def show(self, job):
        return dict(field.split("=", 1) for field in self.run("scontrol", "show", "job", job).split() if "=" in field)

    def wait(self, job):
        wait_until(lambda: time.sleep(0.5) or not self.run("squeue", "--noheader", f"--jobs={job}").strip(), 300)
        return self.show(job)
