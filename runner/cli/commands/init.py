"""`lockstep init`: a small working project to start from."""

from pathlib import Path

from runner.config.reference import json_schema
from runner.runtime import bundled
from runner.runtime.errors import InputError


def init(folder: Path) -> list[Path]:
    """Write the starter project into `folder`, and return its files."""
    templates = sorted(path for path in (bundled.folder("configs") / "starter").iterdir() if path.is_file())
    files = {folder / path.name: path.read_text() for path in templates}
    files[folder / "config.schema.json"] = json_schema()
    if existing := [path for path in files if path.exists()]:
        raise InputError(f"{existing[0]} already exists. Give an empty folder, as in `lockstep init my-project`.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be made: {error.strerror}. Give another folder.") from None
    for path, content in files.items():
        path.write_text(content)
    return list(files)
