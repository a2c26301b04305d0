"""A copy of a run folder at an fsspec URL. A checkpoint there is whole while it has a manifest."""

import functools
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.checkpoint import manifest
from runner.checkpoint.manifest import MANIFEST, Damaged
from runner.runtime.errors import InputError
from runner.runtime.run_folder import sync

_CHECKPOINT_FILE = re.compile(r"step-([0-9]{8,})/([^/]+)")


def check_client(url: str) -> None:
    """Raise unless fsspec has a client for this URL. Nothing is contacted."""
    import fsspec

    protocol, _ = fsspec.core.split_protocol(url.partition("::")[0])
    try:
        fsspec.get_filesystem_class(protocol or "file")
    except ImportError as error:
        raise InputError(f"checkpoint.mirror needs a client for {protocol}, which is not installed. {error}.") from None
    except ValueError:
        raise InputError(
            f"checkpoint.mirror: fsspec does not know {protocol}://. Give s3://, gs:// or a path."
        ) from None


class RemoteRun:
    """Reads and writes that copy. Its methods raise whatever the client does."""

    def __init__(self, url: str) -> None:
        self._url = url

    @functools.cached_property
    def _client(self) -> tuple[Any, str]:
        import fsspec

        files, root = fsspec.url_to_fs(self._url, skip_instance_cache=True)
        return files, root.rstrip("/")

    @property
    def _files(self) -> Any:
        return self._client[0]

    def _path(self, name: str = "") -> str:
        return f"{self._client[1]}/{name}".rstrip("/")

    def read(self, name: str) -> bytes | None:
        """A small file, if there is one."""
        self._files.invalidate_cache()
        try:
            return bytes(self._files.cat_file(self._path(name)))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        """Replace a small file, so that a reader sees the old one or the new."""
        path = self._path(name)
        if self._files.async_impl:  # an object store, where a write is like that anyway
            self._files.pipe_file(path, content)
        else:
            self._make_folder_of(path)
            self._files.pipe_file(f"{path}.partial", content)
            self._files.mv(f"{path}.partial", path)

    def checkpoints(self) -> dict[int, set[str]]:
        """The names of the files of each step, whole or not, oldest first."""
        self._files.invalidate_cache()
        found: dict[int, set[str]] = {}
        with suppress(FileNotFoundError):
            for path in self._files.find(self._path("checkpoints")):
                if match := _CHECKPOINT_FILE.fullmatch(path.rpartition("checkpoints/")[2]):
                    found.setdefault(int(match[1]), set()).add(match[2])
        return dict(sorted(found.items()))

    def upload(self, folder: Path, step: int, present: set[str], is_wanted: Callable[[], bool]) -> None:
        """Make the copy of `step`, whose files are `present`, equal to the checkpoint in `folder`."""
        text, earlier = (folder / MANIFEST).read_bytes(), self.read(name_in(step, MANIFEST))
        files, there = manifest.parse(text, folder), manifest.Files()
        if earlier == text and present >= files.keys():
            return
        if earlier is not None:
            with suppress(Damaged):
                there = manifest.parse(earlier, self._url)
        self.remove(step, {name for name in present if manifest.is_format_file(name)} - files.keys())
        self._make_folder_of(self._path(name_in(step, MANIFEST)))
        for name in files:
            if not is_wanted():
                return
            if name not in present or there.get(name) != files[name]:
                self._files.put_file(str(folder / name), self._path(name_in(step, name)))
        if (folder / MANIFEST).read_bytes() == text:  # else it was saved again meanwhile
            self.write(name_in(step, MANIFEST), text)

    def download(self, step: int, folder: Path) -> None:
        """Put a checkpoint's files into an empty folder. It raises `Damaged` unless they are whole."""
        text = self.read(name_in(step, MANIFEST)) or b""
        for name in manifest.parse(text, f"{self._url}/{name_in(step, '')}"):
            try:
                self._files.get_file(self._path(name_in(step, name)), str(folder / name))
            except FileNotFoundError:
                raise Damaged(f"{name} is missing") from None
            sync(folder / name)
        (folder / MANIFEST).write_bytes(text)
        sync(folder / MANIFEST)
        manifest.verify(folder)

    def remove(self, step: int, names: Iterable[str]) -> None:
        """Delete these files of a checkpoint, the manifest first."""
        for name in sorted(names, key=lambda name: name != MANIFEST):
            with suppress(FileNotFoundError):
                self._files.rm_file(self._path(name_in(step, name)))
        if not self._files.async_impl:
            with suppress(OSError):
                self._files.rmdir(self._path(name_in(step, "")))

    def _make_folder_of(self, path: str) -> None:
        if not self._files.async_impl:  # an object store has no folders, and its client would make a bucket
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)


def name_in(step: int, name: str) -> str:
    """The path of a checkpoint's file within a run folder."""
    return f"checkpoints/step-{step:08}/{name}"
