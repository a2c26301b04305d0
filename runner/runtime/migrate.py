"""How the run folders of earlier releases differ from today's. `checkpoint/migrate.py` has the same for checkpoints.

Nothing here writes. `RunFolder` and `own_files` apply it as they read, so a command that only reads leaves an old
folder as it is. `own_files.adopt` adds the files that such a folder lacks, once a launch has been accepted.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml


def migrate_identity(identity: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a lockstep.json in today's form. Format 2 noted only the step of each rewind."""
    if "rewinds" not in identity:
        return identity
    rewinds = []
    for number, rewind in enumerate(identity["rewinds"]):
        if isinstance(rewind, int):
            rewinds.append({"step": rewind, "id": str(number)})
        else:
            rewinds.append(rewind)
    return identity | {"rewinds": rewinds}


def is_copy_without_identity(folder: Path, config_file: Path) -> bool:
    """Return whether a run folder with no lockstep.json is a copy: its config then names another folder that exists."""
    try:
        original = Path(yaml.safe_load(config_file.read_bytes())["run_dir"])
        return not original.samefile(folder)
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return False


def wrote_weights_without_listing(history: Iterable[Mapping[str, Any]], summary: Mapping[str, Any]) -> bool:
    """Return whether the weights in a run folder that has no listing of its files are the run's own.

    They are if the run has ever finished, since only a release that listed nothing finishes without a listing.
    """
    return summary.get("status") == "finished" or any(line.get("status") == "finished" for line in history)
