"""The GPU check's own conduct. `make gpu-check` runs its real stages."""

import json
import sys
from pathlib import Path

import psutil

from benchmarks.gpu_check import __main__ as gpu_check


def test_a_stage_that_fails_or_hangs_keeps_its_figures_and_stops_no_other(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "STAGE_SECONDS", 2)
    noting = "import json, os, subprocess; open('figures.json', 'w').write(json.dumps({'seen': %s})); "
    scripts = {
        "fails": noting % 1 + "1 / 0",
        "hangs": noting % "subprocess.Popen(['sleep', '99']).pid" + "os.wait()",
        "passes": noting % f"list(json.load(open('{tmp_path}/results.json'))['stages'])",
    }
    assert not gpu_check.check(tmp_path, {name: [sys.executable, "-c", code] for name, code in scripts.items()})
    assert gpu_check.check(tmp_path, {"later": [sys.executable, "-c", ""]})

    results = json.loads(Path("results.json").read_text())
    stages = results["stages"]
    assert [stage["status"] for stage in stages.values()] == ["failed", "out of time", "passed", "passed"]
    assert (stages["fails"]["seen"], stages["passes"]["seen"]) == (1, list(scripts))
    child = stages["hangs"]["seen"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert "ZeroDivisionError" in Path("fails.log").read_text()
    assert results["device"] and results["versions"]["torch"]
