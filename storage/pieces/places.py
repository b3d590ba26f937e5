"""Files in a folder or at an fsspec URL, and what must be done differently on the two."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from embervault.storage.errors import StorageError
from embervault.storage.extras import require
from embervault.storage.folder import is_store

Location = str | os.PathLike[str]


class RemotePlace:
    """Names under a URL. Store folders travel through a temporary folder."""

    def __init__(self, filesystem: Any, root: str) -> None:
        self._fs = filesystem
        self.root = root.rstrip("/")

    def label(self, name: str = "") -> str:
        """The URL of `name`, without any password that the given URL held."""
        url = str(self._fs.unstrip_protocol(f"{self.root}/{name}" if name else self.root))
        scheme, _, rest = url.partition("://")
        host, slash, path = rest.partition("/")
        return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """Each filesystem has exceptions of its own; callers get one kind."""
        try:
            self._fs.invalidate_cache()
            yield
        except (FileNotFoundError, FileExistsError):
            raise
        except Exception as error:
            raise StorageError(f"{self.label()}: {error or type(error).__name__}") from error

    def entries(self) -> dict[str, dict[str, Any]]:
        """What the filesystem says of each name at the top. Nothing, if the place is new."""
        with suppress(FileNotFoundError), self._reaching():
            found = self._fs.ls(self.root or "/", detail=True)
            return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in found}
        return {}

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of every file under `folder`, by its name under the root."""
        with self._reaching():
            found = self._fs.find(f"{self.root}/{folder}", detail=True)
        return {name.removeprefix(f"{self.root}/"): entry["size"] for name, entry in found.items()}

    def exists(self, name: str) -> bool:
        """Whether the file is there now."""
        with self._reaching():
            return bool(self._fs.exists(f"{self.root}/{name}"))

    def read(self, name: str) -> bytes:
        """A small file's content."""
        with self._reaching():
            return bytes(self._fs.cat_file(f"{self.root}/{name}"))

    def create(self, name: str, data: bytes) -> None:
        """Make a file appear whole, or raise `FileExistsError`."""
        with self._reaching():
            self._fs.pipe_file(f"{self.root}/{name}", data, mode="create")

    def remove(self, name: str) -> None:
        """Delete a file."""
        with suppress(FileNotFoundError), self._reaching():
            self._fs.rm_file(f"{self.root}/{name}")

    def remove_folder(self, folder: str) -> None:
        """Delete a folder and all in it."""
        for name in self.sizes(folder):
            self.remove(name)
        with suppress(OSError), self._reaching():  # Object stores have no folders.
            for parent, _, _ in self._fs.walk(f"{self.root}/{folder}", topdown=False):
                self._fs.rmdir(parent)

    @contextmanager
    def building(self, folder: str) -> Iterator[Path]:
        """A local folder whose files are at `folder` once the block has ended well."""
        with tempfile.TemporaryDirectory(prefix="embervault-piece-") as scratch:
            yield Path(scratch)
            with self._reaching():
                # Object stores need no folders, and would create a bucket that was only mistyped.
                if not self._fs.async_impl:
                    self._fs.makedirs(f"{self.root}/{folder}", exist_ok=True)
                for name in sizes_in(Path(scratch)):
                    self._fs.put_file(f"{scratch}/{name}", f"{self.root}/{folder}/{name}")

    @contextmanager
    def fetching(self, folder: str, names: Mapping[str, int]) -> Iterator[Path]:
        """A local folder with those of the files `names` that `folder` has."""
        with tempfile.TemporaryDirectory(prefix="embervault-piece-") as scratch:
            for name in names:
                with suppress(FileNotFoundError), self._reaching():
                    self._fs.get_file(f"{self.root}/{folder}/{name}", f"{scratch}/{name}")
            yield Path(scratch)


class LocalPlace(RemotePlace):
    """A folder on this machine. Stores are written and read where they lie, and synced."""

    def label(self, name: str = "") -> str:
        return str(Path(self.root or "/", name))

    def create(self, name: str, data: bytes) -> None:
        root = Path(self.label())
        with _opened_folder(root) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if (root / name).exists():
                raise FileExistsError(self.label(name))
            with (root / ".manifest").open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            (root / ".manifest").rename(root / name)
            os.fsync(descriptor)

    def remove_folder(self, folder: str) -> None:
        shutil.rmtree(self.label(folder), ignore_errors=True)

    @contextmanager
    def building(self, folder: str) -> Iterator[Path]:
        path = Path(self.label(folder))
        created = [parent for parent in (path, *path.parents) if not parent.exists()]
        path.mkdir(parents=True)
        yield path
        for child in created:
            sync_folder(child.parent)

    @contextmanager
    def fetching(self, folder: str, names: Mapping[str, int]) -> Iterator[Path]:
        yield Path(self.label(folder))


def place_at(url: Location, storage_options: Mapping[str, Any] | None = None) -> RemotePlace:
    """The place that a path or URL names."""
    fsspec = require("fsspec", "files")
    if not os.fspath(url):
        raise ValueError("the destination is empty: give a folder or a URL")
    try:
        filesystem, root = fsspec.core.url_to_fs(os.fspath(url), **(storage_options or {}))
    except ImportError as error:  # fsspec's message says which package the protocol needs.
        raise ModuleNotFoundError(str(error)) from error
    if not isinstance(filesystem, fsspec.get_filesystem_class("file")):
        return RemotePlace(filesystem, root)
    if is_store(root) or Path(root).is_file():
        what = "a store" if is_store(root) else "a file"
        raise ValueError(f"{root} is {what}, not a folder of backups or of a published model")
    return LocalPlace(filesystem, root)


def sizes_in(folder: Path) -> dict[str, int]:
    """The size of each file in a local folder, by name."""
    return {path.name: path.stat().st_size for path in sorted(folder.glob("*")) if path.is_file()}


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` durable."""
    with _opened_folder(folder) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened_folder(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
