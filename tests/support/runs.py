"""Reading run folders back, without Lockstep's help."""

import functools
import json
import os
import socket
import sys
import traceback
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file

import runner

RUN = Path("runs/config")  # where the config that `written` makes is trained


def weights(run_dir):
    return load_file(Path(run_dir, "model.safetensors"))


def json_lines(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    text = Path(path).read_text() if Path(path).exists() else ""
    return [json.loads(line, parse_constant=refuse) for line in text.splitlines(keepends=True) if line[-1] == "\n"]


def lines(run_dir):
    """metrics.jsonl, less what depends on the clock."""
    every = json_lines(Path(run_dir, "metrics.jsonl"))
    return [{name: value for name, value in line.items() if not name.startswith("perf/")} for line in every]


def curve(run_dir, name="train/loss"):
    return [line[name] for line in lines(run_dir) if name in line]


def history(run_dir, event):
    return [line for line in json_lines(Path(run_dir, "history.jsonl")) if line["event"] == event]


def summary(run_dir):
    return json.loads(Path(run_dir, "summary.json").read_text())


def saved_steps(run_dir):
    return sorted(int(path.name[5:]) for path in Path(run_dir).glob("checkpoints/step-*"))


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.name == ".lock" or path.stat().st_mtime_ns) for path in files}


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=0)


def assert_same_run(actual, expected):
    assert_close(weights(actual), weights(expected), tolerance=0)
    assert lines(actual) == lines(expected)


def written(config, path="config.yaml"):
    Path(path).write_text(yaml.safe_dump(config, sort_keys=False))
    return str(Path(path).absolute())


def in_child(function):
    """Call a function in a forked process, which may be killed. Returns the status that `lockstep` would have."""
    return _status_of(_forked(function))


def in_children(processes, function):
    """The same on several processes, as srun starts them: none is ended because another has. Returns each status."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": processes, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}

    def as_rank(rank):
        os.environ.update({name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()})
        torch.set_num_threads(1)
        return function()

    pids = [_forked(functools.partial(as_rank, rank)) for rank in range(processes)]
    return [_status_of(pid) for pid in pids]


def _status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _forked(function):
    import torch._dynamo  # noqa: F401  # once, and not in each child

    if pid := os.fork():
        return pid
    code = 99
    try:
        code = 75 if getattr(function(), "status", None) == "interrupted" else 0
    except runner.RunError as error:
        code = error.exit_code
    except OSError:
        code = 1
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(code)
