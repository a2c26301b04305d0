"""The copy of a project's source that a SLURM job imports, so that the project can be edited while the job waits."""

import hashlib
import itertools
import json
import os
import shutil
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from runner.cli.launcher import slurm
from runner.config.document import read_file
from runner.config.load import run_dir_of
from runner.config.schema import Config
from runner.runtime import bundled, console
from runner.runtime.errors import InputError
from runner.runtime.privacy import keep_as_private
from runner.runtime.redaction import redact, redact_text
from runner.runtime.run_folder import RunFolder

VARIABLE = "LOCKSTEP_SNAPSHOT"  # in which a batch script names its snapshot
_MANIFEST = ".lockstep-snapshot.json"
_PARTIAL = ".lockstep-partial-code"  # a snapshot while it is written or removed
_OPT_OUT = ".nosnapshot"
_MOST_BYTES, _MOST_FILES = 100_000_000, 10_000
_MOST_SEARCHED = 2_000  # names in which a folder must show some code, so that a dataset is never listed whole
_CODE = {".py", ".pyi", ".pyx", ".so", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
_SETTINGS = {".yaml", ".yml", ".toml", ".ini", ".cfg", ".json", ".txt", ".j2", ".jinja", ".sh"}
_MOST_SETTINGS_BYTES = 100_000  # a larger file of these kinds is data


class Snapshot:
    """A project's source, read into memory. Its data is only linked to, for code that finds it through `__file__`.

    Args:
        configs: The runs that share the snapshot.
        home: The folder of their batch script.
    """

    def __init__(self, configs: Sequence[Config], home: Path) -> None:
        self._home, self._runs = home.resolve(), [os.path.relpath(run_dir_of(each), home) for each in configs]
        self._roots = _project_folders(configs)
        self._base = Path(os.path.commonpath(self._roots or [self._home]))
        self._config_files = {file.resolve() for config in configs for file in config.origin.files}
        self._files: dict[Path, bytes] = {}
        self._links: list[Path] = []
        self._bytes = 0
        for root in self._roots:
            if not any(parent in self._roots for parent in root.parents):
                self._add_folder(root, [])

    def write(self, place: Path) -> str:
        """Write to what `place_in` gave. Return a report, with what changed since the last snapshot."""
        latest = max(self._home.glob(f"code*/{_MANIFEST}"), key=os.path.getmtime, default=None)
        earlier = _read_manifest(latest.parent) if latest else {}
        manifest = {
            "lockstep": metadata.version("lockstep"),
            "base": str(self._base),
            "folders": [self._name(root) for root in self._roots],
            "runs": self._runs,
            "files": {self._name(path): hashlib.sha256(content).hexdigest() for path, content in self._files.items()},
            "links": [self._name(path) for path in self._links],
        }
        partial = place.with_name(_PARTIAL)
        shutil.rmtree(partial, ignore_errors=True)
        self._write_files(partial / "new", manifest)
        if place.exists():
            place.rename(partial / "old")
        (partial / "new").rename(place)
        shutil.rmtree(partial, ignore_errors=True)
        lines = [f"Source files frozen in {place}: {len(self._files)}"]
        if folders := [os.path.relpath(path) for path in self._links if path.is_dir()]:
            lines.append(f"Linked as data, not frozen: {', '.join(folders[:8])}{', ...' * (len(folders) > 8)}")
        return "\n".join([*lines, *(_changes(earlier, manifest) if earlier else ())])

    def _write_files(self, place: Path, manifest: dict[str, Any]) -> None:
        place.mkdir(parents=True)
        keep_as_private(place, self._roots)
        for name in manifest["folders"]:
            (place / name).mkdir(parents=True, exist_ok=True)
        (place / _MANIFEST).write_text(json.dumps(manifest, indent=2))
        for path in [*self._files, *self._links]:
            copy = place / self._name(path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path in self._files:
                copy.touch(path.stat().st_mode & 0o777 | 0o600)
                keep_as_private(copy, [path])
                copy.write_bytes(self._files[path])
            else:
                copy.symlink_to(path)

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self._base))

    def _add_folder(self, folder: Path, above: list[Path]) -> None:
        above = [*above, folder.resolve()]
        for path in sorted(folder.iterdir()):
            try:
                if path.is_dir():
                    self._add_subfolder(path, above)
                elif path.is_file():
                    self._add_file(path)
            except PermissionError:  # the job could not read it either
                continue
            self._check_limits(path)

    def _add_subfolder(self, folder: Path, above: list[Path]) -> None:
        real = folder.resolve()
        if any(each.is_relative_to(real) for each in above):  # a link that leads back up
            return
        if any(root.is_relative_to(folder) for root in self._roots):
            self._add_folder(folder, above)
        elif not _is_left_out(folder):
            # A link to the snapshot's own home would be a loop to whatever copies the run folder.
            if self._home.is_relative_to(real) or _must_open(folder):
                self._add_folder(folder, above)
            else:
                self._links.append(folder)

    def _add_file(self, path: Path) -> None:
        size = path.stat().st_size
        is_config = path.resolve() in self._config_files
        is_settings = path.suffix in _SETTINGS and size <= _MOST_SETTINGS_BYTES
        if (is_config or is_settings) and _has_secret(path, is_config):
            if not is_config:  # the job reads submitted.yaml
                self._links.append(path)
        elif path.suffix in _CODE or is_settings:
            self._bytes += size
            self._check_limits(path)
            self._files[path] = path.read_bytes()
        else:
            self._links.append(path)

    def _check_limits(self, last: Path) -> None:
        if self._bytes > _MOST_BYTES:
            weights = {path: len(content) for path, content in self._files.items()} | {last: last.stat().st_size}
        elif len(self._files) + len(self._links) > _MOST_FILES:
            weights = dict.fromkeys([*self._files, *self._links], 1)
        else:
            return
        parts: Counter[Path] = Counter()
        for path, weight in weights.items():
            root = next(root for root in self._roots if path.is_relative_to(root))
            parts[root.joinpath(*path.parent.relative_to(root).parts[:1])] += weight
        raise InputError(
            f"slurm.snapshot: the project is over the limit of {_MOST_BYTES // 10**6} MB or {_MOST_FILES:,} files. "
            f"Its largest part is {parts.most_common(1)[0][0]}. Put an empty file named {_OPT_OUT} in each folder "
            "that need not be frozen, submit from a folder that holds only the project, or set slurm.snapshot=false."
        )


def place_in(home: Path) -> Path:
    """Where a new snapshot goes: `code`, or else the first of `code-2` and so on that is free to be replaced."""
    places = (home / ("code" if number == 1 else f"code-{number}") for number in itertools.count(1))
    return next(place for place in places if not os.path.lexists(place) or _may_replace(place))


def copies_in(place: Path) -> dict[str, str]:
    """For a job that starts: each of the project's folders, and its copy in the snapshot."""
    manifest = _read_manifest(place)
    if not manifest or not all((place / name).exists() for name in manifest["files"]):
        raise InputError(f"The job's snapshot of the code, {place}, is missing or incomplete. Submit the run again.")
    if (installed := metadata.version("lockstep")) != manifest["lockstep"]:
        console.warn(f"The job was submitted with Lockstep {manifest['lockstep']}, and runs with {installed}.")
    return {str(Path(manifest["base"], name)): str(place / name) for name in manifest["folders"]}


def _has_secret(path: Path, is_config: bool) -> bool:
    """Return whether a secret is typed into a file of settings, which then must not be copied."""
    if is_config or path.suffix in (".yaml", ".yml"):
        with suppress(InputError):
            data = read_file(path, str(path)).data
            if repr(redact(data)) != repr(data):
                return True
    text = path.read_text(encoding="utf-8", errors="replace")  # also for what is in comments
    return redact_text(text, is_config=True) != text


def _read_manifest(place: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((place / _MANIFEST).read_bytes()))
    except (OSError, ValueError):
        return {}


def _may_replace(place: Path) -> bool:
    """Whether this is a snapshot that holds only what Lockstep wrote, and that no queued job uses."""
    if place.is_symlink() or not (manifest := _read_manifest(place)):
        return False
    for folder, folders, files in os.walk(place):
        paths = [Path(folder, name) for name in (*folders, *files)]
        if Path(folder).name != "__pycache__" and not all(_is_as_written(path, place, manifest) for path in paths):
            return False
    jobs = [RunFolder(place.parent / run).read_job().get("job") for run in manifest["runs"]]
    return not slurm.states(filter(None, jobs))


def _is_as_written(path: Path, place: Path, manifest: dict[str, Any]) -> bool:
    """Return whether something in a snapshot is a folder, or a link or a file that nobody has changed since."""
    name = str(path.relative_to(place))
    if path.is_symlink():
        return name in manifest["links"]
    if path.is_dir() or name == _MANIFEST:
        return True
    return name in manifest["files"] and manifest["files"][name] == hashlib.sha256(path.read_bytes()).hexdigest()


def _changes(earlier: dict[str, Any], manifest: dict[str, Any]) -> list[str]:
    old, new = ({Path(each["base"], name): sha for name, sha in each["files"].items()} for each in (earlier, manifest))
    lines = [
        f"  {'added' if path not in old else 'removed' if path not in new else 'changed'} {os.path.relpath(path)}"
        for path in sorted(old | new)
        if old.get(path) != new.get(path)
    ]
    if earlier["lockstep"] != manifest["lockstep"]:
        lines.append(f"  Lockstep went from {earlier['lockstep']} to {manifest['lockstep']}")
    return ["Since the last snapshot:", *lines] if lines else ["The code is the same as in the last snapshot."]


def _project_folders(configs: Sequence[Config]) -> list[Path]:
    """The working folder, the import paths, and a project around them that is installed in editable mode."""
    named = {path for config in configs for path in (config.work_dir, *config.import_paths) if path}
    folders = {Path(path).resolve() for path in named}
    folders |= {project for project in _editable_projects() if any(project in each.parents for each in folders)}
    return sorted(folder for folder in folders if folder.is_dir() and not (folder / _OPT_OUT).exists())


def _editable_projects() -> Iterator[Path]:
    for distribution in metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            yield Path(unquote(urlparse(origin["url"]).path)).resolve()


def _is_left_out(folder: Path) -> bool:
    """Runs, snapshots and virtual environments are neither copied nor linked to."""
    if folder.name in (".git", "__pycache__", _PARTIAL):
        return True
    if any((folder / name).exists() for name in ("pyvenv.cfg", "conda-meta", _MANIFEST)):
        return True
    is_run = RunFolder(folder).is_run() or (folder / "code" / _MANIFEST).exists()
    return is_run and not any(folder.glob("*.py"))


def _must_open(folder: Path) -> bool:
    """Whether a folder holds code to copy or something to leave out, and so cannot be linked to as a whole."""
    if folder.name.startswith(".") or (folder / _OPT_OUT).exists() or folder.resolve() == bundled.PACKAGE:
        return False
    waiting, budget = deque([folder]), _MOST_SEARCHED
    while waiting:
        with suppress(PermissionError), os.scandir(current := waiting.popleft()) as listing:
            entries = list(itertools.islice(listing, budget + 1))
            if (budget := budget - len(entries)) < 0:
                return False
            if any(Path(entry.name).suffix in _CODE for entry in entries) or _is_left_out(current):
                return True
            waiting += [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
    return False
