"""An OS error in Lockstep's own work, told as one line with its path, its cause and the way out."""

import errno
import os
import sys
import traceback
from pathlib import Path

from runner.runtime import bundled
from runner.runtime.errors import InputError, RunError

_LIBRARIES = {*sys.stdlib_module_names, "click", "jinja2", "psutil", "safetensors", "torch", "typer", "yaml"}
_WRONG_PATH = {
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Change its permissions, or give another path."),
    errno.EROFS: "Give a path that you can write to.",
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP), "Give another path."),
    errno.ENAMETOOLONG: "Give a shorter name.",
}
_WAYS_OUT = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Make room, and run the same command again."),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Raise `ulimit -n`, and run the same command again."),
    errno.EPIPE: "Its reader has gone. For all of the output, send it to a file.",
}


def explain_os_error(error: BaseException) -> RunError | None:
    """An OS error in Lockstep's own work, as one line. None for any other, such as one in the user's code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = all(
        Path(frame.f_code.co_filename).is_relative_to(bundled.PACKAGE)
        or frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES
        for frame in frames
    )
    if not (isinstance(error, OSError) and error.errno and is_ours):
        return None
    try:
        Path.cwd()
    except FileNotFoundError:
        if error.errno == errno.ENOENT:
            return InputError("The working folder has been deleted. Change to one that exists.")
    # A failed write names no file, but the `Path` whose method failed is still on the stack.
    paths = [each for frame in frames if isinstance(each := frame.f_locals.get("self"), Path)]
    is_output = flush_output() or error.errno == errno.EPIPE
    place = error.filename or (paths[-1] if paths else "standard output" if is_output else None)
    way_out = (_WRONG_PATH | _WAYS_OUT).get(error.errno, "Check the machine and its disks, and try again.")
    words = [f"{place}:" if place else "", f"{error.strerror}.", way_out, *getattr(error, "__notes__", ())]
    return (InputError if error.errno in _WRONG_PATH else RunError)(" ".join(words).lstrip())


def flush_output() -> bool:
    """Flush stdout and stderr, and return whether one failed. That one is discarded, or it would fail again at exit."""
    failed = False
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            failed = True
    return failed
