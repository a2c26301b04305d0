"""Test and measure Lockstep on this machine's GPUs, into FOLDER/results.json and a log for each stage.

With no GPU, the tests run on simulated ones, and the other stages are rehearsed on the CPU at a small size. Stages
that are not named keep their earlier results.
"""

import argparse
import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.gpu_check.stages import GPUS, ROOT, STAGES
from runner.runtime.run_folder import write_atomically

STAGE_SECONDS, TOTAL_SECONDS = 8 * 60 - 10, 25 * 60 - 20  # less the time that ending a stage takes
_LEAST_SECONDS = 90  # kept for each stage that is still to come
_LIBRARIES = "accelerate", "transformers", "lightning", "triton", "deepspeed", "pydantic"


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    device = torch.cuda.get_device_name() if GPUS else f"CPU ({platform.machine()})"
    return {"rehearsal": not GPUS, "device": device, "gpus": GPUS, "versions": versions}


def run_stage(command: list[str], log: Path, seconds: float) -> dict[str, Any]:
    """Run `command` in a scratch folder, where it keeps its figures so far in figures.json."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="lockstep-gpu-check-") as scratch, log.open("wb") as output:
        paths = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
        offline = {
            "WANDB_MODE": "disabled",
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        own = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "LOCKSTEP_CACHE": f"{scratch}/cache", **offline}
        process = subprocess.Popen(command, cwd=scratch, env=os.environ | own, stdout=output, stderr=output)
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            _end_family(process)
        figures = json.loads(path.read_text()) if (path := Path(scratch, "figures.json")).exists() else {}
    return {"status": status, "seconds": round(time.monotonic() - began), "log": log.name, **figures}


def _end_family(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        for member in (*psutil.Process(process.pid).children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def check(folder: Path, commands: dict[str, list[str]]) -> bool:
    """Run the stages in order, whatever becomes of each. Return whether all passed."""
    deadline, path, results = time.monotonic() + TOTAL_SECONDS, folder / "results.json", machine()
    earlier = json.loads(path.read_text()) if path.exists() else {}
    is_same_machine = all(earlier.get(key) == value for key, value in results.items())
    stages = results["stages"] = earlier["stages"] if is_same_machine else {}
    print(f"On {GPUS} {results['device']}." if GPUS else "There is no GPU, so this is a rehearsal on the CPU.")

    def note(name: str, result: dict[str, Any]) -> None:
        stages[name] = result
        write_atomically(path, json.dumps(results, indent=2) + "\n")
        print(f"{name}: {json.dumps(result, indent=2)}", flush=True)

    for number, (name, command) in enumerate(commands.items(), 1):
        note(name, {"status": "running"})
        seconds = min(STAGE_SECONDS, deadline - time.monotonic() - _LEAST_SECONDS * (len(commands) - number))
        note(name, run_stage(command, log := folder / f"{name}.log", seconds))
        if stages[name]["status"] != "passed":
            print(*log.read_text(errors="replace").splitlines()[-40:], sep="\n", flush=True)
    print(f"The results are in {path}." + " They are a rehearsal's, and say nothing about a GPU." * (not GPUS))
    return all(stages[name]["status"] == "passed" for name in commands)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("stages", metavar="STAGE", nargs="*", help=f"Default: all of {', '.join(STAGES)}")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}. Choose from: {', '.join(STAGES)}.")
    if str(options.folder) in STAGES:
        parser.error(f"{options.folder} is a stage. Give the folder for the results first.")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{options.folder} cannot be made: {error.strerror}. Give another folder.")
    commands = {name: [sys.executable, "-m", "benchmarks.gpu_check.stages", name] for name in options.stages or STAGES}
    sys.exit(not check(options.folder, commands))


if __name__ == "__main__":
    main()
