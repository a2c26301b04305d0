"""Which of a project's files go into a job's snapshot: its source is copied, and its data is only linked to."""

import itertools
import json
import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

from runner.config.document import read_file
from runner.config.schema import Config
from runner.runtime import bundled
from runner.runtime.errors import InputError
from runner.runtime.redaction import redact, redact_text
from runner.runtime.run_folder import RunFolder

MANIFEST_NAME = ".lockstep-snapshot.json"  # the file that marks a folder as a snapshot
PARTIAL_NAME = ".lockstep-partial-code"  # holds a snapshot while it is written or removed
_OPT_OUT_NAME = ".nosnapshot"

_MAX_BYTES = 100_000_000
_MAX_FILES = 10_000
_MAX_SEARCHED_NAMES = 2_000  # among which a folder must show some code, so that a dataset is never listed whole
_CODE_SUFFIXES = {".py", ".pyi", ".pyx", ".so", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
_SETTINGS_SUFFIXES = {".yaml", ".yml", ".toml", ".ini", ".cfg", ".json", ".txt", ".j2", ".jinja", ".sh"}
_MAX_SETTINGS_BYTES = 100_000  # a larger file of these kinds is data


class ProjectFiles:
    """A project's source, read into memory, and a list of its data.

    Args:
        configs: The runs whose project it is.
        job_folder: The folder that will hold the snapshot, as a resolved path.

    Attributes:
        roots: The project's folders. One may lie within another.
        sources: The content of each file to copy.
        links: The files and folders to link to, for code that finds its data through `__file__`.
    """

    def __init__(self, configs: Sequence[Config], job_folder: Path) -> None:
        self.roots = _project_folders(configs)
        self.sources: dict[Path, bytes] = {}
        self.links: list[Path] = []
        self._job_folder = job_folder
        self._config_files = {file.resolve() for config in configs for file in config.origin.files}
        self._source_bytes = 0

        for root in self.roots:
            is_nested = any(parent in self.roots for parent in root.parents)
            if not is_nested:
                self._add_folder(root, ancestors=[])

    def _add_folder(self, folder: Path, ancestors: list[Path]) -> None:
        """Add what `folder` holds. `ancestors` are the real paths of the folders through which it was reached."""
        ancestors = [*ancestors, folder.resolve()]
        for path in sorted(folder.iterdir()):
            try:
                if path.is_dir():
                    self._add_subfolder(path, ancestors)
                elif path.is_file():
                    self._add_file(path)
            except PermissionError:  # the job could not read it either
                continue
            self._check_limits(path)

    def _add_subfolder(self, folder: Path, ancestors: list[Path]) -> None:
        real_path = folder.resolve()
        if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):  # a link that leads back up
            return
        if any(root.is_relative_to(folder) for root in self.roots):
            self._add_folder(folder, ancestors)
            return
        if _is_left_out(folder):
            return

        # A link to a folder that holds the snapshot would be a loop to whatever copies the run folder.
        holds_snapshot = self._job_folder.is_relative_to(real_path)
        if holds_snapshot or not _can_link_whole(folder):
            self._add_folder(folder, ancestors)
        else:
            self.links.append(folder)

    def _add_file(self, path: Path) -> None:
        size = path.stat().st_size
        is_config = path.resolve() in self._config_files
        is_settings = path.suffix in _SETTINGS_SUFFIXES and size <= _MAX_SETTINGS_BYTES

        if (is_config or is_settings) and _has_secret(path, is_config):
            if not is_config:  # a config needs no link, since the job reads submitted.yaml
                self.links.append(path)
        elif path.suffix in _CODE_SUFFIXES or is_settings:
            self._source_bytes += size
            self._check_limits(path)
            self.sources[path] = path.read_bytes()
        else:
            self.links.append(path)

    def _check_limits(self, latest: Path) -> None:
        """Raise if the project is too large. `latest` is the path that is being added, and may not be read yet."""
        if self._source_bytes > _MAX_BYTES:
            sizes = {path: len(content) for path, content in self.sources.items()}
            sizes[latest] = latest.stat().st_size
        elif len(self.sources) + len(self.links) > _MAX_FILES:
            sizes = dict.fromkeys([*self.sources, *self.links], 1)
        else:
            return
        raise InputError(
            f"slurm.snapshot: the project is over the limit of {_MAX_BYTES // 10**6} MB or {_MAX_FILES:,} files. "
            f"Its largest part is {self._largest_part(sizes)}. Put an empty file named {_OPT_OUT_NAME} in each folder "
            "that need not be frozen, submit from a folder that holds only the project, or set slurm.snapshot=false."
        )

    def _largest_part(self, sizes: dict[Path, int]) -> Path:
        """Return the folder just below a root whose files have the largest sum of `sizes`, or that root itself."""
        totals: Counter[Path] = Counter()
        for path, size in sizes.items():
            root = next(root for root in self.roots if path.is_relative_to(root))
            subfolders = path.parent.relative_to(root).parts
            part = root / subfolders[0] if subfolders else root
            totals[part] += size
        return max(totals, key=lambda part: totals[part])


def _project_folders(configs: Sequence[Config]) -> list[Path]:
    """Return the working folder, the import paths, and any project around them that is installed in editable mode."""
    named = set()
    for config in configs:
        for path in (config.work_dir, *config.import_paths):
            if path:
                named.add(Path(path).resolve())

    folders = set(named)
    for project in _editable_projects():
        if any(project in folder.parents for folder in named):
            folders.add(project)
    return sorted(folder for folder in folders if folder.is_dir() and not (folder / _OPT_OUT_NAME).exists())


def _editable_projects() -> Iterator[Path]:
    for distribution in metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            yield Path(unquote(urlparse(origin["url"]).path)).resolve()


def _has_secret(path: Path, is_config: bool) -> bool:
    """Return whether a secret is typed into a file of settings, which then must not be copied."""
    if is_config or path.suffix in (".yaml", ".yml"):
        with suppress(InputError):
            data = read_file(path, str(path)).data
            if repr(redact(data)) != repr(data):
                return True
    text = path.read_text(encoding="utf-8", errors="replace")  # also for what is in comments
    return redact_text(text, is_config=True) != text


def _is_left_out(folder: Path) -> bool:
    """Return whether a folder is neither copied nor linked to, as runs, snapshots and virtual environments are not."""
    if folder.name in (".git", "__pycache__", PARTIAL_NAME):
        return True
    if any((folder / name).exists() for name in ("pyvenv.cfg", "conda-meta", MANIFEST_NAME)):
        return True
    is_run = RunFolder(folder).is_run() or (folder / "code" / MANIFEST_NAME).exists()
    return is_run and not any(folder.glob("*.py"))


def _can_link_whole(folder: Path) -> bool:
    """Return whether one link can stand for a folder, because it shows no code to copy and nothing to leave out."""
    if folder.name.startswith(".") or (folder / _OPT_OUT_NAME).exists() or folder.resolve() == bundled.PACKAGE:
        return True

    waiting = deque([folder])
    names_left = _MAX_SEARCHED_NAMES
    while waiting:
        current = waiting.popleft()
        with suppress(PermissionError), os.scandir(current) as listing:
            entries = list(itertools.islice(listing, names_left + 1))
            names_left -= len(entries)
            if names_left < 0:
                return True
            has_code = any(Path(entry.name).suffix in _CODE_SUFFIXES for entry in entries)
            if has_code or _is_left_out(current):
                return False
            waiting += [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
    return True
