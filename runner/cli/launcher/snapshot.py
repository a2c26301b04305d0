"""The copy of a project's source that a SLURM job imports, so that the project can be edited while the job waits."""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from runner.cli.launcher import slurm
from runner.cli.launcher.project_files import MANIFEST_NAME, PARTIAL_NAME, ProjectFiles
from runner.config.load import run_dir_of
from runner.config.schema import Config
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.privacy import keep_as_private
from runner.runtime.run_folder import RunFolder

VARIABLE = "LOCKSTEP_SNAPSHOT"  # in which a batch script names its snapshot
_MAX_LISTED_FOLDERS = 8


class CodeSnapshot:
    """A project's source as it is at this moment, ready to be written beside a batch script.

    Args:
        configs: The runs that share the snapshot.
        job_folder: The folder of their batch script.
    """

    def __init__(self, configs: Sequence[Config], job_folder: Path) -> None:
        self._job_folder = job_folder.resolve()
        self._runs = [os.path.relpath(run_dir_of(config), job_folder) for config in configs]
        self._project = ProjectFiles(configs, self._job_folder)
        # The snapshot has the layout of this folder.
        self._base = Path(os.path.commonpath(self._project.roots or [self._job_folder]))

    def write(self, snapshot_dir: Path) -> str:
        """Write the snapshot to the folder that `choose_dir` gave, and return a report for the user."""
        earlier_manifest = _latest_manifest(self._job_folder)
        manifest = self._manifest()

        # It is renamed into place, so that a kill never leaves half of a snapshot there.
        partial = snapshot_dir.with_name(PARTIAL_NAME)
        shutil.rmtree(partial, ignore_errors=True)
        self._write_files(partial / "new", manifest)
        if snapshot_dir.exists():
            snapshot_dir.rename(partial / "old")
        (partial / "new").rename(snapshot_dir)
        shutil.rmtree(partial, ignore_errors=True)

        lines = [f"Source files frozen in {snapshot_dir}: {len(self._project.sources)}"]
        linked_folders = [os.path.relpath(path) for path in self._project.links if path.is_dir()]
        if len(linked_folders) > _MAX_LISTED_FOLDERS:
            linked_folders = [*linked_folders[:_MAX_LISTED_FOLDERS], "..."]
        if linked_folders:
            lines.append(f"Linked as data, not frozen: {', '.join(linked_folders)}")
        if earlier_manifest:
            lines += _describe_changes(earlier_manifest, manifest)
        return "\n".join(lines)

    def _manifest(self) -> dict[str, Any]:
        project = self._project
        return {
            "lockstep": metadata.version("lockstep"),
            "base": str(self._base),
            "folders": [self._name_of(root) for root in project.roots],
            "runs": self._runs,
            "files": {self._name_of(path): _digest(content) for path, content in project.sources.items()},
            "links": [self._name_of(path) for path in project.links],
        }

    def _write_files(self, folder: Path, manifest: dict[str, Any]) -> None:
        folder.mkdir(parents=True)
        keep_as_private(folder, self._project.roots)
        for name in manifest["folders"]:
            (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / MANIFEST_NAME).write_text(json.dumps(manifest, indent=2))

        for path, content in self._project.sources.items():
            copy = folder / self._name_of(path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            permissions = path.stat().st_mode & 0o777
            copy.touch(permissions | 0o600)
            keep_as_private(copy, [path])
            copy.write_bytes(content)

        for path in self._project.links:
            link = folder / self._name_of(path)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)

    def _name_of(self, path: Path) -> str:
        """Return where one of the project's paths lies within the snapshot."""
        return str(path.relative_to(self._base))


def choose_dir(job_folder: Path) -> Path:
    """Return where a new snapshot goes: the first of `code`, `code-2` and so on that is unused or may be replaced."""
    candidate = job_folder / "code"
    number = 1
    while os.path.lexists(candidate) and not _may_replace(candidate):
        number += 1
        candidate = job_folder / f"code-{number}"
    return candidate


def copies_in(snapshot_dir: Path) -> dict[str, str]:
    """Check the snapshot of a job that is starting, and return the copy of each of the project's folders."""
    manifest = _read_manifest(snapshot_dir)
    if not manifest or not all((snapshot_dir / name).exists() for name in manifest["files"]):
        raise InputError(
            f"The job's snapshot of the code, {snapshot_dir}, is missing or incomplete. Submit the run again."
        )
    installed = metadata.version("lockstep")
    if installed != manifest["lockstep"]:
        console.warn(f"The job was submitted with Lockstep {manifest['lockstep']}, and runs with {installed}.")
    return {str(Path(manifest["base"], name)): str(snapshot_dir / name) for name in manifest["folders"]}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_manifest(snapshot_dir: Path) -> dict[str, Any]:
    """Return a snapshot's manifest. It is empty if the folder has none that can be read."""
    try:
        return dict(json.loads((snapshot_dir / MANIFEST_NAME).read_bytes()))
    except (OSError, ValueError):
        return {}


def _latest_manifest(job_folder: Path) -> dict[str, Any]:
    latest = max(job_folder.glob(f"code*/{MANIFEST_NAME}"), key=os.path.getmtime, default=None)
    if latest is None:
        return {}
    return _read_manifest(latest.parent)


def _may_replace(snapshot_dir: Path) -> bool:
    """Return whether a folder is a snapshot that holds only what Lockstep wrote, and that no queued job uses."""
    if snapshot_dir.is_symlink():
        return False
    manifest = _read_manifest(snapshot_dir)
    if not manifest:
        return False

    for folder, subfolders, files in os.walk(snapshot_dir):
        if Path(folder).name == "__pycache__":
            continue
        for name in (*subfolders, *files):
            if not _is_as_written(Path(folder, name), snapshot_dir, manifest):
                return False

    jobs = [RunFolder(snapshot_dir.parent / run).read_job().get("job") for run in manifest["runs"]]
    return not slurm.states(job for job in jobs if job)


def _is_as_written(path: Path, snapshot_dir: Path, manifest: dict[str, Any]) -> bool:
    """Return whether something in a snapshot is a folder, or a link or a file that nobody has changed since."""
    name = str(path.relative_to(snapshot_dir))
    if path.is_symlink():
        return name in manifest["links"]
    if path.is_dir() or name == MANIFEST_NAME:
        return True
    return name in manifest["files"] and manifest["files"][name] == _digest(path.read_bytes())


def _describe_changes(old_manifest: dict[str, Any], new_manifest: dict[str, Any]) -> list[str]:
    """Return the lines that tell the user what changed from one snapshot to the next."""
    old = _digests_by_path(old_manifest)
    new = _digests_by_path(new_manifest)
    lines = []
    for path in sorted(old | new):
        if path not in old:
            lines.append(f"  added {os.path.relpath(path)}")
        elif path not in new:
            lines.append(f"  removed {os.path.relpath(path)}")
        elif old[path] != new[path]:
            lines.append(f"  changed {os.path.relpath(path)}")
    if old_manifest["lockstep"] != new_manifest["lockstep"]:
        lines.append(f"  Lockstep went from {old_manifest['lockstep']} to {new_manifest['lockstep']}")

    if not lines:
        return ["The code is the same as in the last snapshot."]
    return ["Since the last snapshot:", *lines]


def _digests_by_path(manifest: dict[str, Any]) -> dict[Path, str]:
    return {Path(manifest["base"], name): digest for name, digest in manifest["files"].items()}
