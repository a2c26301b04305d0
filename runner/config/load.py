"""Load a config: merge its layers, fill in its references, validate it, and make its paths absolute.

This module also writes a config into a run folder, and cuts one down for debug mode.
"""

import atexit
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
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
    as_reference,
    dotted,
    value_at,
)
from runner.config.links import fill_links, links_to, with_links
from runner.config.literals import Reference
from runner.config.origin import Handover, Origin, Resolved
from runner.config.references import Unavailable, resolve, scalars
from runner.config.schema import Config
from runner.config.writing import dump
from runner.runtime import bundled
from runner.runtime.errors import InputError
from runner.runtime.redaction import SECRET, redact, remember, scrub
from runner.runtime.run_folder import write_atomically

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config
Check = Callable[[Config], Problems]

# These keys say which run this is and where, as its folder does. So they are recorded by value, and never by reference.
_IDENTITY_KEYS = ("name", "run_dir", "work_dir", "import_paths")
# A command on a trained run builds these parts only if it needs them, or never reads them.
_ON_DEMAND = (
    ("task",),
    ("callbacks",),
    ("log",),
    ("checkpoint",),
    ("train", "resume"),
    ("data", "train"),
    ("data", "val"),
    ("data", "test"),
    ("data", "predict"),
)
_DEBUG_VALIDATION_BATCHES = 2


def load_config(source: ConfigSource, overrides: Sequence[str] = (), check: Check | None = None) -> Config:
    """Load a config, and raise all of its mistakes together.

    Args:
        source: A file's path, a bundled config's name, a dict or a `Config`.
        overrides: Words from a command line, such as `train.steps=100`.
        check: Finds more mistakes, which are raised with the others.
    """
    return _load(source, overrides, check, is_needed=lambda path: True)


def load_run_config(path: Path, overrides: Sequence[str] = (), check: Check | None = None) -> Config:
    """Load the config in a run folder, for a command that works on that folder.

    A variable that is not set, or a secret that was left out, is refused only when its target is built. A caller with
    no `check` builds only the task, so of the other keys it needs only the seed.
    """
    if not path.is_file():
        raise InputError(f"{path} is missing. Run the config that this run was started with, which writes it again.")

    def is_needed(key: KeyPath) -> bool:
        if check is None:
            return key == ("seed",)
        return not any(key[: len(parent)] == parent for parent in _ON_DEMAND)

    config = _load(path, overrides, check, is_needed)
    return config.replacing({"run_dir": str(path.parent)})


def write_config(config: Config, path: Path) -> None:
    """Write a config into a file that is as private as the files that the config came from."""
    write_atomically(path, text_of(config), sources=config.origin.files)


def text_of(config: Config) -> str:
    """Return a config as it is recorded, but with its links, so that an override of one key still reaches them."""
    return dump(with_links(config.recorded(), _lasting_links(config)))


def _lasting_links(config: Config) -> dict[KeyPath, Reference]:
    links = config.origin.links.items()
    return {path: link for path, link in links if path[0] not in _IDENTITY_KEYS and not links_to(link, _IDENTITY_KEYS)}


def write_recorded(recorded: Mapping[str, Any], path: Path) -> None:
    """Write a config that a checkpoint has recorded. Its references are not looked up."""
    write_atomically(path, dump(redact(_plain_copy(recorded))))


def typed_secrets(config: Config) -> dict[str, Any]:
    """Return the values that the recorded config lacks in whole or in part, by dotted key."""
    written = config.origin.with_references(config.plain())
    recorded = dict(scalars(redact(written)))
    # `redact` returns the very same object for a value that has no secret.
    return {dotted(path): value for path, value in scalars(written) if recorded[path] is not value}


def run_dir_of(config: Config) -> Path:
    """Return the run folder of a config that has been loaded."""
    assert config.run_dir, "the config is not resolved"
    return Path(config.run_dir)


def mirror_of(config: Config) -> str | None:
    """Return the URL of a config's mirror. A plain path is made absolute."""
    url = config.checkpoint.mirror
    if not url or "://" in url:
        return url
    return str(_absolute(Path(str(config.work_dir)), url))


def for_debugging(config: Config) -> Config:
    """Return the config cut down to a few steps on one device, in a folder that lasts until the interpreter exits."""
    folder = tempfile.mkdtemp(prefix="lockstep-debug-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    steps = config.train.debug_steps
    if config.train.steps:
        steps = min(steps, config.train.steps)
    return config.replacing(
        {
            "run_dir": folder,
            "data.workers": 0,
            "data.limit_val": _DEBUG_VALIDATION_BATCHES,
            "data.limit_test": _DEBUG_VALIDATION_BATCHES,
            "train.steps": steps,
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


def _load(
    source: ConfigSource, overrides: Sequence[str], check: Check | None, is_needed: Callable[[KeyPath], bool]
) -> Config:
    """Load a config. `is_needed` says of a key whether it is a mistake that its value is unavailable."""
    document, default_name, folders = _read(source)
    layers.override(document, overrides)

    links = fill_links(document, _defaults(default_name))
    handover = Handover.inherited()
    references = resolve(document, handover.secrets)
    unavailable = set()
    for path, value in scalars(document.data):
        if isinstance(value, Unavailable):
            unavailable.add(path)
            if value and is_needed(path):  # an empty one has been reported already
                document.problems.append(value)

    config, is_whole = _validate(document, references)
    origin = _origin(config, handover.original_files(document.files), references, unavailable)
    config = _with_absolute_paths(config, default_name, folders).with_origin(replace(origin, links=links))
    _remember_secrets(config, unavailable)

    if _is_too_large(config.recorded()):
        document.problems.append(
            f"{document.place(())}: a config may have {MAX_BYTES // 1024} KiB, and this one has more when it is "
            "written out whole. Keep data in a file of its own."
        )
    found: list[tuple[KeyPath, str]] = []
    if is_whole:
        found.extend(problems.contradictions(config))
    if check:
        try:
            found.extend(check(config))
        except InputError:  # a check that tries a value out stops at one that is unavailable
            if not document.problems:
                raise
    for path, message in found:
        if path not in unavailable:
            document.problems.append(f"{document.place(path)}: {message}")

    if document.problems:
        raise InputError(scrub(document.report()))
    return config


def _defaults(name: str) -> dict[str, Any]:
    """Return what a link gives for a key that the config leaves out."""
    return Config().plain() | {"name": name, "run_dir": Reference("runs/${name}")}


def _read(source: ConfigSource) -> tuple[Document, str, list[Path]]:
    """Return a config merged over those that it extends, its default name, and the folders of its files."""
    if isinstance(source, Config):
        written = with_links(source.origin.with_references(source.plain()), _lasting_links(source))
        is_default = source.origin.leaves_schedule_open and source.schedule == Config().schedule
        if is_default or not source.schedule.model_fields_set:
            del written["schedule"]
        given = Document(_plain_copy(written), files=list(source.origin.files))
    elif isinstance(source, Mapping):
        given = Document(_plain_copy(source))
    else:
        path = layers.find(os.fspath(source), Path())
        document, folders = layers.read_layers(path)
        return document, path.stem, folders
    document, folders = layers.extend(given, Path())
    return document, "run", folders


def _plain_copy(config: Mapping[str, Any]) -> Any:
    """Return a copy of a config that was given in Python, and refuse what could not be written to config.yaml."""
    count = itertools.count()

    def copy(value: Any, path: KeyPath) -> Any:
        if next(count) > MAX_VALUES:
            raise InputError(f"config: it may have {MAX_VALUES:,} values. Keep data in a file of its own.")
        if len(path) > MAX_DEPTH:
            raise InputError(f"config: {dotted(path[:5])}... is nested more than {MAX_DEPTH} levels deep.")
        if isinstance(value, Mapping):
            return {key: copy(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, (*path, index)) for index, item in enumerate(value)]
        return _plain_scalar(value, path)

    return copy(config, ())


def _plain_scalar(value: Any, path: KeyPath) -> Any:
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


def _validate(document: Document, references: Mapping[KeyPath, Reference]) -> tuple[Config, bool]:
    """Return the document as a `Config`, and whether that has all of the document's keys.

    A key that the schema refuses is noted as a problem and removed, so that the rest can still be checked.
    """
    is_whole = True
    is_described = False
    while True:
        try:
            return Config.model_validate(document.data), is_whole
        except ValidationError as error:
            if _turn_numbers_into_text(document, error):
                continue
            is_whole = False
            refused = [problems.path_in(document.data, detail["loc"]) for detail in error.errors()]
            # An unavailable value has a message of its own. Those go first, so that none is described as a wrong type.
            to_remove = [path for path in refused if isinstance(value_at(document.data, path), Unavailable)]
            if not to_remove:
                to_remove = refused
                if not is_described:  # later errors only follow from the removal of keys
                    document.problems += problems.describe(error, document, references)
                    is_described = True
            if () in to_remove:  # the config as a whole
                return Config(), False
            for path in dict.fromkeys(to_remove):
                with suppress(LookupError):  # it went with its section
                    section = value_at(document.data, path[:-1])
                    del section[path[-1]]


def _turn_numbers_into_text(document: Document, error: ValidationError) -> bool:
    """Where a key wants text and has a number, as in `name: 007`, put back what was typed. Return whether any did."""
    paths = []
    for detail in error.errors():
        path = problems.path_in(document.data, detail["loc"])
        if detail["type"] == "string_type" and isinstance(value_at(document.data, path), int | float):
            paths.append(path)
    for path in paths:
        section = value_at(document.data, path[:-1])
        key = path[-1]
        section[key] = document.spellings.get(path, str(section[key]))
    return bool(paths)


def _origin(
    config: Config, files: list[Path], references: Mapping[KeyPath, Reference], unavailable: Container[KeyPath]
) -> Origin:
    """Return the user's files that a config was read from, and the reference behind each value that had one."""
    resolved = {}
    for path, value in scalars(config.plain()):
        given_at = path if path in references else path[:-1]  # one name may have become a list of one
        if given_at not in references or path[0] in _IDENTITY_KEYS:
            continue
        if given_at in unavailable:
            resolved[path] = Resolved(references[given_at], value, public=SECRET)
        else:
            resolved[path] = Resolved.of(references[given_at], value)
    users_files = tuple(file for file in files if file.parent != bundled.folder("configs"))
    optimizer = config.optimizer
    return Origin(
        users_files,
        resolved,
        leaves_schedule_open=not config.schedule.model_fields_set,
        leaves_optimizer_open=bool(optimizer.arguments) and not {"name", "target"} & optimizer.model_fields_set,
    )


def _with_absolute_paths(config: Config, default_name: str, config_folders: list[Path]) -> Config:
    """Fill in the run's name and folders, so that the config means the same from any working folder."""
    was_loaded_before = bool(config.work_dir and config.import_paths)
    name = config.name or default_name
    work_dir = _absolute(Path.cwd(), config.work_dir or ".")

    import_folders = [_absolute(work_dir, path) for path in config.import_paths]
    if not was_loaded_before:
        import_folders.append(work_dir)
        import_folders.extend(folder.resolve() for folder in config_folders)
    import_paths = [str(folder) for folder in dict.fromkeys(import_folders) if folder != bundled.folder("configs")]

    run_dir = _absolute(work_dir, config.run_dir or f"runs/{name}")
    if "WANDB_SWEEP_ID" in os.environ and not was_loaded_before:  # under `wandb agent`, each trial gets a folder
        trial = os.environ.get("WANDB_RUN_ID")
        if trial and trial not in str(run_dir):
            run_dir /= trial
    return config.model_copy(
        update={"name": name, "run_dir": str(run_dir), "work_dir": str(work_dir), "import_paths": import_paths}
    )


def _absolute(base: Path, path: str) -> Path:
    if path.startswith("~/"):
        path = f"{Path.home()}{path[1:]}"
    return Path(os.path.normpath(base / path))


def _remember_secrets(config: Config, unavailable: Container[KeyPath]) -> None:
    """Note the config's secrets, so that they are taken out of any later message."""
    plain = config.plain()
    public = dict(scalars(redact(config.origin.without_secret_variables(plain))))
    secrets = []
    for path, value in scalars(plain):
        if path not in unavailable and str(value) != str(public[path]):
            secrets.append(str(value))
    remember(secrets)


def _is_too_large(recorded: dict[str, Any]) -> bool:
    """Return whether the config.yaml of this config would be too large to be read again."""
    # Writing YAML is slow, and only its indents make it larger than the repr. So a small config skips it.
    if len(repr(recorded)) * MAX_DEPTH <= MAX_BYTES:
        return False
    return len(dump(recorded).encode()) > MAX_BYTES
