"""Turn an OS error in Lockstep's own work into one line with its path, its cause and the way out."""

import errno
import os
import sys
import traceback
from pathlib import Path
from types import FrameType

from runner.runtime import bundled
from runner.runtime.errors import InputError, RunError

# The libraries that Lockstep's own work goes through. A frame from anywhere else is taken for the user's code.
_LIBRARIES = {*sys.stdlib_module_names, "click", "jinja2", "psutil", "safetensors", "torch", "typer", "yaml"}

# With these errors the path itself is wrong, so the same command would fail again.
_ADVICE_FOR_A_WRONG_PATH = {
    errno.EACCES: "Change its permissions, or give another path.",
    errno.EPERM: "Change its permissions, or give another path.",
    errno.EROFS: "Give a path that you can write to.",
    errno.ENOENT: "Give another path.",
    errno.ENOTDIR: "Give another path.",
    errno.EISDIR: "Give another path.",
    errno.EEXIST: "Give another path.",
    errno.ELOOP: "Give another path.",
    errno.ENAMETOOLONG: "Give a shorter name.",
}
_OTHER_ADVICE = {
    errno.ENOSPC: "Make room, and run the same command again.",
    errno.EDQUOT: "Make room, and run the same command again.",
    errno.EFBIG: "Make room, and run the same command again.",
    errno.EMFILE: "Raise `ulimit -n`, and run the same command again.",
    errno.ENFILE: "Raise `ulimit -n`, and run the same command again.",
    errno.EPIPE: "Its reader has gone. For all of the output, send it to a file.",
}
_DEFAULT_ADVICE = "Check the machine and its disks, and try again."


def explain_os_error(error: BaseException) -> RunError | None:
    """Return a one-line error for an OS error in Lockstep's own work.

    Return None for any other error, such as one in the user's code, which needs its traceback.
    """
    if not isinstance(error, OSError) or not error.errno:
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(_is_users_code(frame) for frame in frames):
        return None
    if error.errno == errno.ENOENT and _is_working_folder_deleted():
        return InputError("The working folder has been deleted. Change to one that exists.")

    output_failed = flush_output() or error.errno == errno.EPIPE
    place = error.filename or _innermost_path(frames)
    if not place and output_failed:
        place = "standard output"
    cause = f"{error.strerror}."
    if place:
        cause = f"{place}: {cause}"

    notes = getattr(error, "__notes__", ())
    if error.errno in _ADVICE_FOR_A_WRONG_PATH:
        return InputError(" ".join([cause, _ADVICE_FOR_A_WRONG_PATH[error.errno], *notes]))
    return RunError(" ".join([cause, _OTHER_ADVICE.get(error.errno, _DEFAULT_ADVICE), *notes]))


def _is_users_code(frame: FrameType) -> bool:
    if Path(frame.f_code.co_filename).is_relative_to(bundled.PACKAGE):
        return False
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in _LIBRARIES


def _is_working_folder_deleted() -> bool:
    try:
        Path.cwd()
    except FileNotFoundError:
        return True
    return False


def _innermost_path(frames: list[FrameType]) -> Path | None:
    """Return the `Path` whose method failed. A failed write names no file, but that object is still on the stack."""
    for frame in reversed(frames):
        instance = frame.f_locals.get("self")
        if isinstance(instance, Path):
            return instance
    return None


def flush_output() -> bool:
    """Flush stdout and stderr, and return whether one of them failed."""
    failed = False
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is None:
            continue
        try:
            stream.flush()
        except OSError:
            # Discard what is left in it, or it would fail again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            failed = True
    return failed
