"""Processes that accelerate started once, and that run one function after another. Starting them takes seconds."""

import contextlib
import dataclasses
import faulthandler
import io
import os
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path

import cloudpickle

import runner
from runner.runtime import bundled
from tests.support.commands import ACCELERATE, end_family

_PATIENCE = 240  # seconds


class Pools:
    def __init__(self):
        self._pools = {}

    def call(self, processes, function):
        if processes not in self._pools:
            self._pools[processes] = _start(processes)
        _, connections = self._pools[processes]
        for connection in connections:
            connection.send_bytes(cloudpickle.dumps((Path.cwd(), function)))
        replies = {}
        try:
            while len(replies) < processes:
                # After one process has failed, the others may wait for it for ever.
                failed = any(error for _, error, _ in replies.values())
                ready = wait([each for each in connections if each not in replies], 5 if failed else _PATIENCE)
                if not ready:
                    break
                replies.update({each: cloudpickle.loads(each.recv_bytes()) for each in ready})
        finally:
            errors = [error for _, error, _ in replies.values() if error]
            if len(replies) < processes or not all(isinstance(error, runner.RunError) for error in errors):
                self.close(processes)
        for _, _, output in replies.values():
            print(output, end="")
        if errors or len(replies) < processes:
            raise errors[0] if errors else TimeoutError("a process hangs")
        return [replies[connection][0] for connection in connections]

    def fit(self, processes, config, *overrides, **objects):
        def fit():
            return dataclasses.replace(runner.fit(config, overrides=overrides, **objects), task=None)

        return self.call(processes, fit)[0]

    def close(self, only=None):
        for processes in [only] if only else list(self._pools):
            end_family(self._pools.pop(processes)[0])


def _start(processes):
    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket", backlog=processes) as listener:
        flags = ["--config_file", bundled.folder("launch") / "ddp.yaml", f"--num_processes={processes}"]
        command = [*ACCELERATE, *flags, "-m", __name__, listener.address]
        launcher = subprocess.Popen(command, cwd=Path(__file__).parents[2])
        connections = [listener.accept() for _ in range(processes)]
    return launcher, sorted(connections, key=lambda connection: connection.recv())


def _serve(address):
    connection = Client(address)
    connection.send(int(os.environ["RANK"]))
    with contextlib.suppress(EOFError):
        while message := connection.recv_bytes():
            result, error, output = None, None, io.StringIO()
            faulthandler.dump_traceback_later(_PATIENCE - 5)  # shows where it hangs
            try:
                with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                    folder, function = cloudpickle.loads(message)
                    os.chdir(folder)
                    result = function()
            except runner.RunError as caught:
                error = caught
            except Exception:
                error = RuntimeError(traceback.format_exc())
            faulthandler.cancel_dump_traceback_later()
            connection.send_bytes(cloudpickle.dumps((result, error, output.getvalue())))


if __name__ == "__main__":
    _serve(sys.argv[1])
