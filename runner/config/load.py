"""From what the user gave to a resolved `Config`, and to that of debug mode."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from runner.config import layers, problems
from runner.config.document import MAX_DEPTH, Document, KeyPath, Problems, dotted, dump
from runner.config.schema import Config
from runner.runtime import bundled
from runner.runtime.errors import InputError
from runner.runtime.run_folder import write_atomically

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config
Check = Callable[[Config], Problems]


def load_config(source: ConfigSource, overrides: Sequence[str] = (), check: Check | None = None) -> Config:
    """Resolve a config. Its mistakes, and those that `check` finds in it, are raised together."""
    if isinstance(source, Config | Mapping):
        stem = "run"
        given = Document(_plain(source.plain() if isinstance(source, Config) else source, ()))
        document, folders = layers.extend(given, Path())
    else:
        path = layers.find(os.fspath(source), Path())
        stem = path.stem
        document, folders = layers.read_layers(path)
    layers.override(document, overrides)

    config, is_whole = _validate(document)
    config = _resolve(config, stem, folders)
    found = [*(problems.contradictions(config) if is_whole else ()), *(check(config) if check else ())]
    document.problems += [f"{document.place(path)}: {message}" for path, message in found]
    if document.problems:
        raise InputError(document.report())
    return config


def load_run_config(path: Path, overrides: Sequence[str] = (), check: Check | None = None) -> Config:
    """The config in a run folder, for that folder alone."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Run the config that this run was started with, which writes it again.")
    return load_config(path, overrides, check).replacing({"run_dir": str(path.parent)})


def write_config(config: Config, path: Path) -> None:
    """Write a config as YAML that loads as the same config."""
    write_atomically(path, dump(config.plain()))


def run_dir_of(config: Config) -> Path:
    """The run folder of a config that has been loaded."""
    assert config.run_dir, "the config is not resolved"
    return Path(config.run_dir)


def mirror_of(config: Config) -> str | None:
    """The URL of a config's mirror. A plain path is made absolute."""
    url = config.checkpoint.mirror
    return url if not url or "://" in url else str(_absolute(Path(str(config.work_dir)), url))


def _validate(document: Document) -> tuple[Config, bool]:
    """Wrong keys are noted in the document and left out, so that the rest can still be checked."""
    is_whole = True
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
            document.problems += problems.describe(error, document) if is_whole else []
            is_whole = False
            if not all(path for path, _ in paths):
                return Config(), False
            for path, _ in paths:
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


def _plain(value: Any, path: KeyPath) -> Any:
    """A copy of a config given in Python, which must survive being written to config.yaml."""
    if len(path) > MAX_DEPTH:
        raise InputError(f"config: {dotted(path[:5])}... is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        return {key: _plain(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        return value.item()
    if value is None or isinstance(value, str | int | float):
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
