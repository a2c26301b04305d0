"""A copy of a run folder at an fsspec URL. A checkpoint there is whole while it has a manifest."""

import functools
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from runner.checkpoint import manifest
from runner.checkpoint.attempts import CURVE_NAME, aside_names, step_in_name
from runner.checkpoint.lineage import Lineage
from runner.checkpoint.manifest import MANIFEST, VALUES, Damaged
from runner.checkpoint.store import KEEP
from runner.runtime.errors import InputError
from runner.runtime.privacy import keep_as_private
from runner.runtime.run_folder import sync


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


def told(error: Exception) -> str:
    """Return a client's error without any URL's query or password, since a job's log is in the run folder."""
    return re.sub(r"\?\S+=\S+|(?<=://)[^/\s]*@", "", str(error) or type(error).__name__).rstrip(".")


def step_name(step: int) -> str:
    """Return the name of a checkpoint that is not set aside."""
    return f"step-{step:08}"


class Listing(NamedTuple):
    """What the copy's `checkpoints` folder holds."""

    files: dict[str, set[str]]  # the names of each checkpoint's files, whole or not, by its own name
    curves: list[str]  # the names of those that are set aside

    def steps(self) -> list[int]:
        """Return the steps of the checkpoints that are not set aside, whole or not, oldest first."""
        return sorted(int(name.removeprefix("step-")) for name in self.files if name.startswith("step-"))

    def whole_steps(self) -> list[int]:
        return [step for step in self.steps() if MANIFEST in self.files[step_name(step)]]

    def whole_of(self, step: int) -> list[str]:
        """Return the names of a step's whole checkpoints. One that is not set aside comes first."""
        names = [name for name, files in self.files.items() if name.endswith(step_name(step)) and MANIFEST in files]
        return sorted(names, reverse=True)


class RemoteRun:
    """Reads and writes that copy. Its methods raise whatever the client does.

    Args:
        url: Where it is.
        private_as: A file of the run. In a local folder, what is written is no more readable than that.
    """

    def __init__(self, url: str, private_as: Path) -> None:
        self.url = url
        self._private_as = private_as

    @functools.cached_property
    def _client(self) -> tuple[Any, str]:
        import fsspec

        files, root = fsspec.url_to_fs(self.url, skip_instance_cache=True)
        return files, root.rstrip("/")

    def reconnect(self) -> None:
        """Use a new connection from here on."""
        vars(self).pop("_client", None)

    @property
    def _files(self) -> Any:
        return self._client[0]

    def _path(self, *names: str) -> str:
        return "/".join([self._client[1], *names])

    # Small files

    def read(self, *names: str) -> bytes | None:
        """Return the file at this path within the run, if there is one."""
        self._files.invalidate_cache()
        try:
            return bytes(self._files.cat_file(self._path(*names)))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        """Replace a file, so that a reader sees the old one or the new."""
        path = self._path(name)
        if self._files.async_impl:  # an object store, where a write is like that anyway
            self._files.pipe_file(path, content)
            return
        partial = f"{path}.partial"
        self._make_folder(path.rpartition("/")[0])
        self._files.touch(partial)
        self._keep_private(partial)
        self._files.pipe_file(partial, content)
        self._files.mv(partial, path)

    # Checkpoints

    def listing(self) -> Listing:
        self._files.invalidate_cache()
        found = Listing({}, [])
        with suppress(FileNotFoundError):
            for path in self._files.find(self._path("checkpoints")):
                name, _, file = path.rpartition("checkpoints/")[2].partition("/")
                if file and step_in_name(name) is not None:
                    found.files.setdefault(name, set()).add(file)
                elif CURVE_NAME.fullmatch(name):
                    found.curves.append(name)
        return found

    def manifest_of(self, name: str) -> bytes | None:
        return self.read("checkpoints", name, MANIFEST)

    def lineage_of(self, name: str) -> Lineage | None:
        """Return a checkpoint's lineage, or None if that is damaged."""
        with suppress(Damaged):
            return Lineage.parse(self.read("checkpoints", name, VALUES) or b"")
        return None

    def pin(self, name: str) -> None:
        self.write(f"checkpoints/{name}/{KEEP}", b"This checkpoint is not pruned while this file is here.\n")

    def upload(self, folder: Path, present: set[str], is_wanted: Callable[[], bool]) -> bool:
        """Copy a checkpoint under its own name, over the `present` files of a copy that is not whole.

        Returns whether it is whole there now.
        """
        text = (folder / MANIFEST).read_bytes()
        files = manifest.parse(text, folder)
        self.remove(folder.name, set(filter(manifest.is_format_file, present)) - files.keys())
        self._make_folder(self._path("checkpoints"))
        self._keep_private(self._path("checkpoints"))
        self._make_folder(self._path("checkpoints", folder.name))
        for file in files:
            if not is_wanted():
                return False
            self._files.put_file(str(folder / file), self._path("checkpoints", folder.name, file))
        if (folder / MANIFEST).read_bytes() != text:  # it was saved again meanwhile
            return False
        self.write(f"checkpoints/{folder.name}/{MANIFEST}", text)
        return True

    def download(self, name: str, folder: Path) -> None:
        """Put a checkpoint's files into an empty folder. It raises `Damaged` unless they are whole."""
        text = self.manifest_of(name) or b""
        for file in manifest.parse(text, f"{self.url}/checkpoints/{name}"):
            try:
                self._files.get_file(self._path("checkpoints", name, file), str(folder / file))
            except FileNotFoundError:
                raise Damaged(f"{file} is missing") from None
            sync(folder / file)
        (folder / MANIFEST).write_bytes(text)
        sync(folder / MANIFEST)
        manifest.verify(folder)
        if (reason := self.read("checkpoints", name, KEEP)) is not None:
            (folder / KEEP).write_bytes(reason)

    def set_aside(self, name: str, listing: Listing) -> str:
        """Give a whole checkpoint another name, and return that. At every moment it is whole under one of the two."""
        text = self.manifest_of(name)
        aside = next(free for free in aside_names(name) if self.manifest_of(free) in (None, text))
        files = listing.files.pop(name)
        self.remove(aside, listing.files.get(aside, set()) - files)
        self._make_folder(self._path("checkpoints", aside))
        for file in sorted(files, key=lambda file: file == MANIFEST):
            self._files.cp_file(self._path("checkpoints", name, file), self._path("checkpoints", aside, file))
        self.remove(name, files)
        listing.files[aside] = files
        return aside

    def remove(self, name: str, files: Iterable[str]) -> None:
        """Delete these files of a checkpoint, the manifest first."""
        for file in sorted(files, key=lambda file: file != MANIFEST):
            with suppress(FileNotFoundError):
                self._files.rm_file(self._path("checkpoints", name, file))
        if not self._files.async_impl:
            with suppress(OSError):
                self._files.rmdir(self._path("checkpoints", name))

    def _make_folder(self, path: str) -> None:
        if not self._files.async_impl:  # an object store has no folders, and its client would make a bucket
            self._files.makedirs(path, exist_ok=True)

    def _keep_private(self, path: str) -> None:
        if getattr(self._files, "local_file", False):
            keep_as_private(Path(path), [self._private_as])
