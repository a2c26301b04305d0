import codecs
import io
import sys
from pathlib import Path

import runner
from runner.runtime import console
from tests.support import toys


def test_a_message_survives_an_ascii_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    console.say("Zoë")
    assert terminal.buffer.getvalue() == b"Zo\\xeb\n"


def test_a_stream_that_cannot_encode_a_message_does_not_end_a_run(monkeypatch):
    monkeypatch.setattr(sys, "stdout", codecs.getwriter("ascii")(io.BytesIO()))
    console.say("Zoë")


def test_a_log_on_a_full_disk_does_not_end_a_run(monkeypatch):
    with Path("/dev/full").open("wb", buffering=0) as full:
        for name in ("stdout", "stderr"):
            monkeypatch.setattr(sys, name, io.TextIOWrapper(full, write_through=True))
        status = runner.fit(toys.noisy(), overrides=["data.micro_batch_size=null"]).status  # which also warns
        monkeypatch.undo()
    assert status == "finished"
