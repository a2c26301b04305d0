"""summary.json."""

import threading

import runner
from runner.runtime.run_folder import RunFolder
from tests.support import toys
from tests.support.runs import summary


def test_a_slow_file_system_does_not_hold_up_the_steps(monkeypatch):
    trained, write, waited = threading.Event(), RunFolder.write_summary, []

    def slowly(folder, content, **options):
        if content["status"] == "running" and content["step"]:
            waited.append(trained.wait(20))
        write(folder, content, **options)

    monkeypatch.setattr(RunFolder, "write_summary", slowly)
    at_the_end = runner.on("after_step", lambda run: trained.set(), once=12)
    runner.fit(toys.noisy(checkpoint={"every_steps": 2}), callbacks=[at_the_end])
    assert waited and all(waited)
    assert (summary("runs/run")["status"], summary("runs/run")["step"]) == ("finished", 12)
