"""A copy of a run folder at an fsspec URL. A checkpoint there is whole while it has a manifest."""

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
from runner.runtime.run_folder import step_name, sync

_QUERY_OR_PASSWORD = re.compile(r"\?\S+=\S+|(?<=://)[^/\s]*@")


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


def describe_error(error: Exception) -> str:
    """Return a client's error without any URL's query or password, since a job's log is in the run folder."""
    text = str(error) or type(error).__name__
    return _QUERY_OR_PASSWORD.sub("", text).rstrip(".")


class Listing(NamedTuple):
    """What the copy's `checkpoints` folder holds."""

    files: dict[str, set[str]]  # the names of each checkpoint's files, whole or not, by the checkpoint's name
    curves: list[str]  # the names of the curves that are set aside

    def steps(self) -> list[int]:
        """Return the steps of the checkpoints that are not set aside, whole or not, oldest first."""
        return sorted(int(name.removeprefix("step-")) for name in self.files if name.startswith("step-"))

    def whole_steps(self) -> list[int]:
        """Return the steps of the whole checkpoints that are not set aside, oldest first."""
        return [step for step in self.steps() if MANIFEST in self.files[step_name(step)]]

    def whole_of(self, step: int) -> list[str]:
        """Return the names of a step's whole checkpoints. One that is not set aside comes first."""
        names = [name for name, files in self.files.items() if name.endswith(step_name(step)) and MANIFEST in files]
        return sorted(names, reverse=True)


class _Connection(NamedTuple):
    client: Any  # an fsspec file system
    root: str  # the run's path in it


class RemoteRun:
    """Reads and writes the copy of a run folder. Its methods raise whatever the client does.

    Args:
        url: Where the copy is.
        private_as: A file of the run. In a local folder, what is written is no more readable than that file.
    """

    def __init__(self, url: str, private_as: Path) -> None:
        self.url = url
        self._private_as = private_as
        self._connection: _Connection | None = None

    def reconnect(self) -> None:
        """Use a new connection from here on."""
        self._connection = None

    def _connect(self) -> _Connection:
        connection = self._connection  # which another thread may drop meanwhile
        if connection is None:
            import fsspec

            client, root = fsspec.url_to_fs(self.url, skip_instance_cache=True)
            connection = _Connection(client, root.rstrip("/"))
            self._connection = connection
        return connection

    @property
    def _client(self) -> Any:
        return self._connect().client

    @property
    def _is_object_store(self) -> bool:
        return bool(self._client.async_impl)

    def _path(self, *names: str) -> str:
        return "/".join([self._connect().root, *names])

    # Small files

    def read(self, *names: str) -> bytes | None:
        """Return the content of the file at this path within the run, or None if there is no such file."""
        self._client.invalidate_cache()
        try:
            return bytes(self._client.cat_file(self._path(*names)))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        """Replace a file, so that a reader sees either the old one or the new."""
        path = self._path(name)
        if self._is_object_store:  # every write is like that there
            self._client.pipe_file(path, content)
            return
        partial = f"{path}.partial"
        self._make_folder(path.rpartition("/")[0])
        self._client.touch(partial)
        self._keep_private(partial)
        self._client.pipe_file(partial, content)
        self._client.mv(partial, path)

    # Checkpoints

    def listing(self) -> Listing:
        """Return what the copy's `checkpoints` folder holds now."""
        self._client.invalidate_cache()
        found = Listing({}, [])
        with suppress(FileNotFoundError):
            for path in self._client.find(self._path("checkpoints")):
                relative = path.rpartition("checkpoints/")[2]
                name, _, file = relative.partition("/")
                if file and step_in_name(name) is not None:
                    found.files.setdefault(name, set()).add(file)
                elif CURVE_NAME.fullmatch(name):
                    found.curves.append(name)
        return found

    def manifest_of(self, name: str) -> bytes | None:
        """Return the text of a checkpoint's manifest, or None if it has none."""
        return self.read("checkpoints", name, MANIFEST)

    def lineage_of(self, name: str) -> Lineage | None:
        """Return a checkpoint's lineage, or None if that is damaged."""
        try:
            return Lineage.parse(self.read("checkpoints", name, VALUES) or b"")
        except Damaged:
            return None

    def pin(self, name: str, listing: Listing) -> None:
        """Keep a checkpoint from being pruned, and note that in the listing."""
        self.write(f"checkpoints/{name}/{KEEP}", b"This checkpoint is not pruned while this file is here.\n")
        listing.files[name].add(KEEP)

    def upload(self, folder: Path, present: set[str], is_wanted: Callable[[], bool]) -> bool:
        """Copy a checkpoint under its own name, and return whether it is whole there now.

        Args:
            folder: The checkpoint.
            present: The files of a copy that is there already, and is not whole.
            is_wanted: Is asked before each file whether to go on.
        """
        name = folder.name
        text = (folder / MANIFEST).read_bytes()
        files = manifest.parse(text, folder)
        stale = [file for file in present if manifest.is_format_file(file) and file not in files]
        self.remove(name, stale)
        self._make_folder(self._path("checkpoints"))
        self._keep_private(self._path("checkpoints"))
        self._make_folder(self._path("checkpoints", name))
        for file in files:
            if not is_wanted():
                return False
            self._client.put_file(str(folder / file), self._path("checkpoints", name, file))
        if (folder / MANIFEST).read_bytes() != text:  # it was saved again meanwhile
            return False
        self.write(f"checkpoints/{name}/{MANIFEST}", text)
        return True

    def download(self, name: str, folder: Path) -> None:
        """Put a checkpoint's files into an empty folder. Raise `Damaged` unless they are whole."""
        text = self.manifest_of(name) or b""
        for file in manifest.parse(text, f"{self.url}/checkpoints/{name}"):
            try:
                self._client.get_file(self._path("checkpoints", name, file), str(folder / file))
            except FileNotFoundError:
                raise Damaged(f"{file} is missing") from None
            sync(folder / file)
        (folder / MANIFEST).write_bytes(text)
        sync(folder / MANIFEST)
        manifest.verify(folder)
        reason_to_keep = self.read("checkpoints", name, KEEP)
        if reason_to_keep is not None:
            (folder / KEEP).write_bytes(reason_to_keep)

    def set_aside(self, name: str, listing: Listing) -> str:
        """Give a whole checkpoint another name, and return that. At every moment it is whole under one of the two."""
        text = self.manifest_of(name)
        # A name with the same manifest is that of an earlier move, which was cut short.
        aside = next(other for other in aside_names(name) if self.manifest_of(other) in (None, text))
        files = listing.files.pop(name)
        self.remove(aside, listing.files.get(aside, set()) - files)
        self._make_folder(self._path("checkpoints", aside))
        manifest_last = sorted(files, key=lambda file: file == MANIFEST)
        for file in manifest_last:
            self._client.cp_file(self._path("checkpoints", name, file), self._path("checkpoints", aside, file))
        self.remove(name, files)
        listing.files[aside] = files
        return aside

    def remove(self, name: str, files: Iterable[str]) -> None:
        """Delete these files of a checkpoint, and its folder if that is then empty."""
        manifest_first = sorted(files, key=lambda file: file != MANIFEST)
        for file in manifest_first:
            with suppress(FileNotFoundError):
                self._client.rm_file(self._path("checkpoints", name, file))
        if not self._is_object_store:
            with suppress(OSError):
                self._client.rmdir(self._path("checkpoints", name))

    def _make_folder(self, path: str) -> None:
        if not self._is_object_store:  # which has no folders, and whose client would make a bucket
            self._client.makedirs(path, exist_ok=True)

    def _keep_private(self, path: str) -> None:
        if getattr(self._client, "local_file", False):
            keep_as_private(Path(path), [self._private_as])
