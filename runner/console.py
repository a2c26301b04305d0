"""Messages for the user, printed once however many processes there are."""

import os
import sys


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_first_process():
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # on some clusters it is ASCII
        print(message.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def warn(message: str) -> None:
    if is_first_process():
        print(f"warning: {message}", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
