"""`lockstep init`: a small working project to start from."""

from pathlib import Path

from runner.config.write_docs import json_schema
from runner.runtime import bundled
from runner.runtime.errors import InputError
from runner.runtime.run_folder import write_atomically


def init(folder: Path) -> list[Path]:
    """Write the starter project into `folder`, and return its files."""
    contents = {}
    for template in sorted((bundled.folder("configs") / "starter").iterdir()):
        if template.is_file():
            contents[folder / template.name] = template.read_text()
    contents[folder / "config.schema.json"] = json_schema()

    # An earlier `init` that was cut short left some of the files, unchanged. This one finishes its work.
    existing = [path for path in contents if path.exists()]
    was_cut_short = len(existing) < len(contents) and all(_has_content(path, contents[path]) for path in existing)
    if existing and not was_cut_short:
        raise InputError(f"{existing[0]} already exists. Give an empty folder, as in `lockstep init my-project`.")

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be made: {error.strerror}. Give another folder.") from None
    for path, content in contents.items():
        write_atomically(path, content)
    return list(contents)


def _has_content(path: Path, content: str) -> bool:
    return path.is_file() and path.read_bytes() == content.encode()
