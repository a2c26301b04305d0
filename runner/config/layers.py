"""One config out of several layers: the files that it extends, the file itself, and the command line."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.config.document import MAX_DEPTH, Document, KeyPath, Reference, dotted, parse, parse_scalar, read_file
from runner.config.references import resolve_now
from runner.runtime import bundled
from runner.runtime.errors import InputError, suggest
from runner.runtime.redaction import redact_text
from runner.runtime.run_folder import RunFolder


def find(name: str, folder: Path, place: str = "") -> Path:
    """The config file that `name` means: a path from `folder`, or a bundled name."""
    known = {path.stem: path for path in bundled.folder("configs").glob("*.yaml")}
    try:
        path = folder / Path(name).expanduser()
        if path.is_file():
            return path
    except (OSError, RuntimeError):  # a name that no file can have
        pass
    if name in known:
        return known[name]
    raise InputError(f"{place}{name} is neither a file nor a bundled config. {suggest(name, known)}")


def read_layers(path: Path, chain: tuple[Path, ...] = ()) -> tuple[Document, list[Path]]:
    """The file merged over those it extends, and the folders of them all."""
    document, folder = read_file(path, str(path)), RunFolder(path.absolute().parent)
    if path.absolute() in (folder.config, folder.submitted) and folder.is_run():
        _follow_folder(document, folder, path)
    return extend(document, path.parent, (*chain, path.resolve()))


def _follow_folder(document: Document, folder: RunFolder, path: Path) -> None:
    """A run's own config means the folder that it is in, wherever that has been moved or copied to."""
    data = document.data
    if not (isinstance(data, dict) and data.get("work_dir") and data.get("import_paths")):  # which are written last
        raise InputError(
            f"{path} has been cut short. To write it again, run the config that this run was started with, "
            f"with run_dir={folder.path}."
        )
    first, work_dir = Path(str(data.get("run_dir"))), Path(str(data["work_dir"]))
    data["run_dir"] = str(folder.path)
    if not work_dir.exists() and first.is_relative_to(work_dir):  # the whole project may have moved with it
        inside = first.relative_to(work_dir).parts
        if inside and folder.path.parts[-len(inside) :] == inside:
            moved = data["work_dir"] = str(folder.path.parents[len(inside) - 1])
            paths = [Path(str(each)) for each in data["import_paths"]]
            data["import_paths"] = [
                str(moved / each.relative_to(work_dir) if each.is_relative_to(work_dir) else each) for each in paths
            ]


def extend(document: Document, folder: Path, chain: tuple[Path, ...] = ()) -> tuple[Document, list[Path]]:
    """The document merged over those it extends, which are looked for from `folder`, and their folders."""
    document.data = {} if document.data is None else document.data
    if not isinstance(document.data, dict):
        raise InputError(f"{document.place(())}: a config is a mapping, with lines such as `seed: 0`.")
    name, place = document.data.pop("extends", None), document.place(("extends",))
    if name is None:
        return document, [folder]
    if not isinstance(name, str):
        raise InputError(f"{place}: extends takes one path or bundled name, not {name!r}.")
    if isinstance(name, Reference):
        named = Document({"extends": name}, document.places)
        resolve_now(named)
        name = named.data["extends"]
    path = find(name, folder, f"{place}: ")
    if path.resolve() in chain or len(chain) > MAX_DEPTH:
        circle = " -> ".join(each.name for each in (*chain, path))
        raise InputError(f"{place}: extends goes in a cycle: {circle}. Remove one of these extends.")
    base, folders = read_layers(path, chain)
    if document.data.get("optimizers"):
        base.data.pop("optimizer", None)
    base.data = _merged(base.data, document.data, ())
    _take_notes(base, document)
    return base, [folder, *folders]


def split_overrides(words: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs of key and text from `key=value`, `--key=value` and `--key value`."""
    pairs = []
    remaining = iter(words)
    for word in remaining:
        key, equals, text = word.removeprefix("--").partition("=")
        if not equals and word.startswith("--"):
            text = next(remaining, "--")
            equals = "" if text.startswith("--") else "="
        if not equals or not key:
            typed = redact_text(word, is_config=True)
            raise InputError(f"command line: {typed} has no value. Write key=value, as in train.steps=100.")
        pairs.append((key, text))
    return pairs


def override(document: Document, words: Sequence[str]) -> None:
    """Apply the command line's `words` to the document."""
    # A new kind clears its section, so it goes before the keys that are meant for it.
    pairs = sorted(split_overrides(words), key=lambda pair: not pair[0].endswith(("_target_", "schedule.name")))
    for key, text in pairs:
        parts = key.replace("[", ".").replace("]", "").split(".")
        if len(parts) > MAX_DEPTH or not all(parts):
            raise InputError(f"command line: {key} is not a key. Join its parts with single dots.")
        path = tuple(int(part) if part.isdecimal() and len(part) < 10 else part for part in parts)
        if text.startswith(("[", "{", "'", '"')):
            layer = parse(text, "command line", path, numbered=False)
        else:
            layer = parse_scalar(text, "command line", path)
        document.data = _set(document.data, path, layer.data, ())
        for length in range(1, len(path)):
            document.places.setdefault(path[:length], "command line")
        _take_notes(document, layer)


def _take_notes(document: Document, layer: Document) -> None:
    document.places.update(layer.places)
    document.spellings = {path: text for path, text in document.spellings.items() if path not in layer.places}
    document.spellings.update(layer.spellings)
    document.problems += layer.problems
    document.files += layer.files


def _set(node: Any, path: KeyPath, value: Any, at: KeyPath) -> Any:
    if not path:
        return _merged(node, value, at)
    key, here = path[0], (*at, path[0])
    if isinstance(node, list) or (node is None and key == 0):
        items = list(node or [])
        if not isinstance(key, int) or key > len(items):
            raise InputError(
                f"command line: {dotted(at)} is a list. Give a position from 0 to {len(items)}, not {key}."
            )
        items[key : key + 1] = [_set(items[key] if key < len(items) else None, path[1:], value, here)]
        return items
    section = node if isinstance(node, dict) else {}
    item = _set(section.get(key), path[1:], value, here)
    return {key: item} if _changes_kind(section, {key: item}, at) else {**section, key: item}


def _merged(base: Any, top: Any, path: KeyPath) -> Any:
    if top is None and len(path) == 1 and isinstance(base, dict) and path != ("task",):
        return base  # an empty section changes nothing
    if not isinstance(base, dict) or not isinstance(top, dict) or _changes_kind(base, top, path):
        return top
    return base | {key: _merged(base.get(key), value, (*path, key)) for key, value in top.items()}


def _changes_kind(base: dict[Any, Any], top: dict[Any, Any], path: KeyPath) -> bool:
    """Whether `top` names another target or schedule, for which the keys in `base` were not meant."""
    if path[-1:] == ("schedule",) and (kind := top.get("_target_", top.get("name"))):
        return str(kind).lower() != str(base.get("_target_", base.get("name", "one_cycle"))).lower()
    # A base with no target has arguments that were waiting for one.
    return "_target_" in top and top["_target_"] != base.get("_target_", top["_target_"])
