"""From what the user gave to a resolved `Config`, and to that of debug mode."""

import atexit
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from runner.config import layers, problems
from runner.config.document import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_VALUES,
    Document,
    KeyPath,
    Problems,
    Reference,
    as_reference,
    dotted,
    dump,
)
from runner.config.origin import Handover, Origin, Resolved
from runner.config.references import Unavailable, resolve, scalars
from runner.config.schema import Config
from runner.runtime import bundled
from runner.runtime.errors import InputError
from runner.runtime.redaction import SECRET, redact, remember, scrub
from runner.runtime.run_folder import write_atomically

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config
Check = Callable[[Config], Problems]

# They say which run this is and where, as its folder does, so they are recorded by value.
_IDENTITY = ("name", "run_dir", "work_dir", "import_paths")
# What a command on a trained run builds only if it needs it, or never reads.
_ON_DEMAND = (
    *(("task",), ("callbacks",), ("log",), ("checkpoint",), ("train", "resume")),
    *(("data", key) for key in ("train", "val", "test", "predict")),
)


def load_config(source: ConfigSource, overrides: Sequence[str] = (), check: Check | None = None) -> Config:
    """Resolve a config. Its mistakes, and those that `check` finds in it, are raised together."""
    return _load(source, overrides, check, is_needed=lambda path: True)


def load_run_config(path: Path, overrides: Sequence[str] = (), check: Check | None = None) -> Config:
    """The config in a run folder, for that folder alone.

    A variable that is not set, or a secret that was left out, is refused only when its target is built. A caller with
    no `check` builds only the task, so of the other keys it needs only the seed.
    """
    if not path.is_file():
        raise InputError(f"{path} is missing. Run the config that this run was started with, which writes it again.")

    def is_needed(key: KeyPath) -> bool:
        if check is None:
            return key == ("seed",)
        return not any(key[: len(parent)] == parent for parent in _ON_DEMAND)

    return _load(path, overrides, check, is_needed).replacing({"run_dir": str(path.parent)})


def write_config(config: Config, path: Path) -> None:
    """Write a config as it is recorded, in a file that is as private as those that it came from."""
    write_atomically(path, dump(config.recorded()), sources=config.origin.files)


def write_recorded(recorded: Mapping[str, Any], path: Path) -> None:
    """Write a config that a checkpoint has recorded. Its references are not looked up."""
    write_atomically(path, dump(redact(_plain(recorded, (), itertools.count()))))


def typed_secrets(config: Config) -> dict[str, Any]:
    """The values that the recorded config lacks in whole or in part, by dotted key."""
    written = config.origin.with_references(config.plain())
    recorded = dict(scalars(redact(written)))
    return {dotted(path): value for path, value in scalars(written) if recorded[path] is not value}


def _load(
    source: ConfigSource, overrides: Sequence[str], check: Check | None, is_needed: Callable[[KeyPath], bool]
) -> Config:
    document, stem, folders = _read(source)
    layers.override(document, overrides)
    handover = Handover.inherited()
    references = resolve(document, handover.secrets)
    unavailable = {path: value for path, value in scalars(document.data) if isinstance(value, Unavailable)}
    document.problems += [cause for path, cause in unavailable.items() if cause and is_needed(path)]

    config, is_whole = _validate(document, references)
    files = [Path(name) for file in document.files for name in handover.files.get(str(file), [str(file)])]
    config = _resolve(config, stem, folders).with_origin(_origin(config, files, references, unavailable))
    _remember_secrets(config, unavailable)
    if _is_too_large(config.recorded()):
        document.problems.append(
            f"{document.place(())}: a config may have {MAX_BYTES // 1024} KiB, and this one has more when it is "
            "written out whole. Keep data in a file of its own."
        )
    found = list(problems.contradictions(config)) if is_whole else []
    try:
        found += check(config) if check else ()
    except InputError:  # a check that tries a value out stops at one that is unavailable
        if not document.problems:
            raise
    found = [(path, message) for path, message in found if path not in unavailable]
    document.problems += [f"{document.place(path)}: {message}" for path, message in found]
    if document.problems:
        raise InputError(scrub(document.report()))
    return config


def _read(source: ConfigSource) -> tuple[Document, str, list[Path]]:
    """Return a config merged over those that it extends, its default name, and the folders of its files."""
    if isinstance(source, Config):
        written = source.origin.with_references(source.plain())
        given = Document(_plain(written, (), itertools.count()), files=list(source.origin.files))
    elif isinstance(source, Mapping):
        given = Document(_plain(source, (), itertools.count()))
    else:
        path = layers.find(os.fspath(source), Path())
        document, folders = layers.read_layers(path)
        return document, path.stem, folders
    document, folders = layers.extend(given, Path())
    return document, "run", folders


def _is_too_large(recorded: dict[str, Any]) -> bool:
    """Return whether config.yaml could not be read again. Writing YAML is slow, and only its indents make it larger."""
    return len(repr(recorded)) * MAX_DEPTH > MAX_BYTES and len(dump(recorded).encode()) > MAX_BYTES


def _origin(
    config: Config, files: list[Path], references: Mapping[KeyPath, Reference], unavailable: Container[KeyPath]
) -> Origin:
    resolved = {}
    for path, value in scalars(config.plain()):
        given_at = path if path in references else path[:-1]  # one name may have become a list of one
        if given_at not in references or path[0] in _IDENTITY:
            continue
        if given_at in unavailable:
            resolved[path] = Resolved(references[given_at], value, public=SECRET)
        else:
            resolved[path] = Resolved.of(references[given_at], value)
    return Origin(tuple(file for file in files if file.parent != bundled.folder("configs")), resolved)


def _remember_secrets(config: Config, unavailable: Container[KeyPath]) -> None:
    plain = config.plain()
    public = dict(scalars(redact(config.origin.without_secret_variables(plain))))
    texts = {path: str(value) for path, value in scalars(plain) if path not in unavailable}
    remember(text for path, text in texts.items() if text != str(public[path]))


def run_dir_of(config: Config) -> Path:
    """The run folder of a config that has been loaded."""
    assert config.run_dir, "the config is not resolved"
    return Path(config.run_dir)


def mirror_of(config: Config) -> str | None:
    """The URL of a config's mirror. A plain path is made absolute."""
    url = config.checkpoint.mirror
    return url if not url or "://" in url else str(_absolute(Path(str(config.work_dir)), url))


def _validate(document: Document, references: Mapping[KeyPath, Reference]) -> tuple[Config, bool]:
    """Wrong keys are noted in the document and left out, so that the rest can still be checked."""
    is_whole = True
    is_described = False
    while True:
        try:
            return Config.model_validate(document.data), is_whole
        except ValidationError as error:
            paths = [(problems.path_in(document.data, item["loc"]), item["type"]) for item in error.errors()]
            # `name: 007` and `time: 90` are text, as they were typed.
            if numbers := [path for path, kind in paths if kind == "string_type" and _is_number(document, path)]:
                for path in numbers:
                    section = problems.value_at(document.data, path[:-1])
                    section[path[-1]] = document.spellings.get(path, str(section[path[-1]]))
                continue
            is_whole = False
            wrong = [path for path, _ in paths if isinstance(problems.value_at(document.data, path), Unavailable)]
            if not wrong:
                if not is_described:
                    document.problems += problems.describe(error, document, references)
                is_described = True
                wrong = [path for path, _ in paths]
            if not all(wrong):
                return Config(), False
            for path in dict.fromkeys(wrong):
                with suppress(LookupError):  # gone with its section
                    del problems.value_at(document.data, path[:-1])[path[-1]]


def _is_number(document: Document, path: KeyPath) -> bool:
    return isinstance(problems.value_at(document.data, path), int | float)


def _resolve(config: Config, stem: str, folders: list[Path]) -> Config:
    """Make the config mean the same from any working folder."""
    work_dir = _absolute(Path.cwd(), config.work_dir or ".")
    name = config.name or stem
    importable = [_absolute(work_dir, each) for each in config.import_paths]
    is_new = not (config.work_dir and config.import_paths)  # else it has been resolved before
    if is_new:
        importable += [work_dir, *(folder.resolve() for folder in folders)]
    paths = [str(path) for path in dict.fromkeys(importable) if path != bundled.folder("configs")]
    run_dir = _absolute(work_dir, config.run_dir or f"runs/{name}")
    trial = os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None  # under `wandb agent`
    if trial and is_new and trial not in str(run_dir):
        run_dir /= trial
    return config.model_copy(
        update={"name": name, "run_dir": str(run_dir), "work_dir": str(work_dir), "import_paths": paths}
    )


def _absolute(base: Path, path: str) -> Path:
    return Path(os.path.normpath(base / (f"{Path.home()}{path[1:]}" if path.startswith("~/") else path)))


def _plain(value: Any, path: KeyPath, count: Iterator[int]) -> Any:
    """A copy of a config given in Python, which must survive being written to config.yaml."""
    if next(count) > MAX_VALUES:
        raise InputError(f"config: it may have {MAX_VALUES:,} values. Keep data in a file of its own.")
    if len(path) > MAX_DEPTH:
        raise InputError(f"config: {dotted(path[:5])}... is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        return {key: _plain(item, (*path, key), count) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, (*path, index), count) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        return value.item()
    if isinstance(value, str):
        return as_reference(value, path)
    if value is None or isinstance(value, int | float):
        return value
    raise InputError(
        f"config: {dotted(path)} is a {type(value).__name__}, but a config holds plain values. "
        "Name it with a _target_, or pass it to runner.fit as an argument."
    )


_VALIDATION_BATCHES = 2


def for_debugging(config: Config) -> Config:
    """The config cut down to a few steps on one device, in a folder that lasts until the interpreter exits."""
    folder = tempfile.mkdtemp(prefix="lockstep-debug-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    train = config.train
    return config.replacing(
        {
            "run_dir": folder,
            "data.workers": 0,
            "data.limit_val": _VALIDATION_BATCHES,
            "data.limit_test": _VALIDATION_BATCHES,
            "train.steps": min(train.steps or train.debug_steps, train.debug_steps),
            "train.strategy": "ddp",
            "train.deepspeed": None,
            "train.offload": "none",
            "train.shard_size": None,
            "checkpoint.mirror": None,
            "train.sync_batchnorm": False,
            "train.compile": False,
            "train.resume": "auto",
            "train.init_progress": False,
            "log.every_steps": 1,
            "log.wandb.mode": "disabled",
            "guard.hang_seconds": None,
        }
    )
