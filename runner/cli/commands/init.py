"""`lockstep init`: a small working project to start from."""

from pathlib import Path

from runner.config.reference import json_schema
from runner.runtime import bundled
from runner.runtime.errors import InputError
from runner.runtime.run_folder import write_atomically


def init(folder: Path) -> list[Path]:
    """Write the starter project into `folder`, and return its files."""
    templates = sorted(path for path in (bundled.folder("configs") / "starter").iterdir() if path.is_file())
    files = {folder / path.name: path.read_text() for path in templates}
    files[folder / "config.schema.json"] = json_schema()
    existing = [path for path in files if path.exists()]
    is_unfinished = len(existing) < len(files) and all(_holds(path, files[path]) for path in existing)
    if existing and not is_unfinished:
        raise InputError(f"{existing[0]} already exists. Give an empty folder, as in `lockstep init my-project`.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be made: {error.strerror}. Give another folder.") from None
    for path, content in files.items():
        write_atomically(path, content)
    return list(files)


def _holds(path: Path, content: str) -> bool:
    return path.is_file() and path.read_bytes() == content.encode()
