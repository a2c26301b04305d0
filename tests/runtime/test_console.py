import io
import sys

from runner.runtime import console


def test_a_message_survives_an_ascii_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    console.say("Zoë")
    assert terminal.buffer.getvalue() == b"Zo\\xeb\n"
