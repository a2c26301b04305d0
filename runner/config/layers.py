"""Merge a config's layers: the files that it extends, the file itself, and the command line."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.config.aliases import follow_anchors
from runner.config.document import MAX_DEPTH, Document, KeyPath, dotted, parse, parse_key, parse_scalar, read_file
from runner.config.literals import Reference
from runner.config.references import resolve_now
from runner.runtime import bundled
from runner.runtime.errors import InputError, suggest
from runner.runtime.redaction import redact_text
from runner.runtime.run_folder import RunFolder


def find(name: str, folder: Path, place: str = "") -> Path:
    """Return the config file that `name` means.

    Args:
        name: A path, or the name of a bundled config.
        folder: The folder that a relative path starts from.
        place: The start of the message if there is no such file.
    """
    try:
        path = folder / Path(name).expanduser()
        if path.is_file():
            return path
    except (OSError, RuntimeError):  # a name that no file can have
        pass
    bundled_configs = {path.stem: path for path in bundled.folder("configs").glob("*.yaml")}
    if name in bundled_configs:
        return bundled_configs[name]
    raise InputError(f"{place}{name} is neither a file nor a bundled config. {suggest(name, bundled_configs)}")


def read_layers(path: Path, chain: tuple[Path, ...] = ()) -> tuple[Document, list[Path]]:
    """Read a file and merge it over the files that it extends. Return the result, and the folders of all those files.

    Args:
        path: The config file.
        chain: The files whose `extends` led here, by which a cycle is found.
    """
    document = read_file(path, str(path))
    folder = RunFolder(path.absolute().parent)
    if path.absolute() in (folder.config, folder.submitted) and folder.is_run():
        _point_at_run_folder(document, folder, path)
    return extend(document, path.parent, (*chain, path.resolve()))


def _point_at_run_folder(document: Document, folder: RunFolder, path: Path) -> None:
    """Make a run's own config mean the folder that it is in, wherever that has been moved or copied to."""
    data = document.data
    if not (isinstance(data, dict) and data.get("work_dir") and data.get("import_paths")):  # these are written last
        raise InputError(
            f"{path} has been cut short. To write it again, run the config that this run was started with, "
            f"with run_dir={folder.path}."
        )
    old_run_dir = Path(str(data.get("run_dir")))
    old_work_dir = Path(str(data["work_dir"]))
    data["run_dir"] = str(folder.path)

    new_work_dir = _moved_work_dir(old_work_dir, old_run_dir, folder.path)
    if new_work_dir is None:
        return
    import_paths = []
    for entry in data["import_paths"]:
        import_path = Path(str(entry))
        if import_path.is_relative_to(old_work_dir):
            import_path = new_work_dir / import_path.relative_to(old_work_dir)
        import_paths.append(str(import_path))
    data["work_dir"] = str(new_work_dir)
    data["import_paths"] = import_paths


def _moved_work_dir(old_work_dir: Path, old_run_dir: Path, run_dir: Path) -> Path | None:
    """Return the new working folder if the whole project seems to have moved, with the run folder in it."""
    if old_work_dir.exists() or not old_run_dir.is_relative_to(old_work_dir):
        return None
    inside = old_run_dir.relative_to(old_work_dir).parts
    if not inside or run_dir.parts[-len(inside) :] != inside:
        return None
    return run_dir.parents[len(inside) - 1]


def extend(document: Document, folder: Path, chain: tuple[Path, ...] = ()) -> tuple[Document, list[Path]]:
    """Merge a document over the files that it extends. Return the result, and `folder` with those files' folders.

    Args:
        document: A config, which may have the key `extends`.
        folder: The folder that a relative `extends` starts from.
        chain: The files whose `extends` led here, by which a cycle is found.
    """
    if document.data is None:
        document.data = {}
    if not isinstance(document.data, dict):
        raise InputError(f"{document.place(())}: a config is a mapping, with lines such as `seed: 0`.")
    name = document.data.pop("extends", None)
    if name is None:
        return document, [folder]

    place = document.place(("extends",))
    if not isinstance(name, str):
        raise InputError(f"{place}: extends takes one path or bundled name, not {name!r}.")
    if isinstance(name, Reference):
        only_extends = Document({"extends": name}, document.places)
        resolve_now(only_extends)
        name = only_extends.data["extends"]
    path = find(name, folder, f"{place}: ")
    if path.resolve() in chain or len(chain) > MAX_DEPTH:
        cycle = " -> ".join(file.name for file in (*chain, path))
        raise InputError(f"{place}: extends goes in a cycle: {cycle}. Remove one of these extends.")

    base, base_folders = read_layers(path, chain)
    if document.data.get("optimizers"):  # several optimizers replace the single one
        base.data.pop("optimizer", None)
    before = base.data
    base.data = _merged(before, document.data, ())
    follow_anchors(base, before, document.data)
    _merge_notes(base, document)
    return base, [folder, *base_folders]


def split_overrides(words: Sequence[str]) -> list[tuple[str, str]]:
    """Return the pairs of key and text in words of the forms `key=value`, `--key=value` and `--key value`."""
    pairs = []
    remaining = iter(words)
    for word in remaining:
        key, equals, text = word.removeprefix("--").partition("=")
        has_value = bool(equals)
        if not has_value and word.startswith("--"):
            following = next(remaining, None)
            if following is not None and not following.startswith("--"):
                text = following
                has_value = True
        if not key or not has_value:
            typed = redact_text(word, is_config=True)
            raise InputError(f"command line: {typed} has no value. Write key=value, as in train.steps=100.")
        pairs.append((key, text))
    return pairs


def override(document: Document, words: Sequence[str]) -> None:
    """Apply the command line's `words` to the document."""
    # A new target or schedule clears its section, so it goes before the keys that are meant for it.
    kinds = []
    others = []
    for key, text in split_overrides(words):
        if key.endswith(("_target_", "schedule.name")):
            kinds.append((key, text))
        else:
            others.append((key, text))

    for key, text in kinds + others:
        path = parse_key(key)
        if len(path) > MAX_DEPTH or "" in path:
            raise InputError(f"command line: {key} is not a key. Join its parts with single dots.")
        if text.startswith(("[", "{", "'", '"')):
            layer = parse(text, "command line", path, numbered=False)
        else:
            layer = parse_scalar(text, "command line", path)
        before = document.data
        document.data = _with_value(before, path, layer.data, ())
        follow_anchors(document, before, layer.data, path)
        document.new_variables += [("vars", key) for key in _variables(document.data) if key not in _variables(before)]
        for length in range(1, len(path)):
            document.places.setdefault(path[:length], "command line")
        _merge_notes(document, layer)


def _variables(data: dict[str, Any]) -> list[str | int]:
    return list(data["vars"]) if isinstance(data.get("vars"), dict) else []


def _merge_notes(document: Document, layer: Document) -> None:
    """Add a layer's places, spellings, problems, files and aliases to those of the document below it."""
    document.places.update(layer.places)
    for path in layer.places:
        document.spellings.pop(path, None)
    document.spellings.update(layer.spellings)
    document.problems += layer.problems
    document.files += layer.files
    document.aliases += layer.aliases


def _with_value(node: Any, path: KeyPath, value: Any, at: KeyPath) -> Any:
    """Return a copy of `node`, which stands at the key `at`, with `value` merged in at `path` below it."""
    if not path:
        return _merged(node, value, at)
    key = path[0]
    rest = path[1:]

    if isinstance(node, list) or (node is None and key == 0):
        items = list(node or [])
        if not isinstance(key, int) or key > len(items):
            raise InputError(
                f"command line: {dotted(at)} is a list. Give a position from 0 to {len(items)}, not {key}."
            )
        if key == len(items):
            items.append(None)
        items[key] = _with_value(items[key], rest, value, (*at, key))
        return items

    section = node if isinstance(node, dict) else {}
    change = {key: _with_value(section.get(key), rest, value, (*at, key))}
    if _changes_kind(section, change, at):
        return change
    return section | change


def _merged(base: Any, top: Any, path: KeyPath) -> Any:
    """Return `top` merged over `base`. Sections are merged key by key, and any other value is replaced."""
    is_top_level_section = len(path) == 1 and isinstance(base, dict) and path != ("task",)
    if top is None and is_top_level_section:
        return base  # an empty section changes nothing
    if not isinstance(base, dict) or not isinstance(top, dict) or _changes_kind(base, top, path):
        return top
    merged = dict(base)
    for key, value in top.items():
        merged[key] = _merged(base.get(key), value, (*path, key))
    return merged


def _changes_kind(base: dict[Any, Any], top: dict[Any, Any], path: KeyPath) -> bool:
    """Return whether `top` names another target or schedule, for which the keys in `base` were not meant."""
    if path[-1:] == ("schedule",):
        new_kind = top.get("_target_", top.get("name"))
        if new_kind:
            old_kind = base.get("_target_", base.get("name", "one_cycle"))
            return str(new_kind).lower() != str(old_kind).lower()
    # A base with no target has arguments that were waiting for one, so those are kept.
    if "_target_" not in top or "_target_" not in base:
        return False
    return bool(top["_target_"] != base["_target_"])
