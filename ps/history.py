"""A shard's store, with the stamps of its versions and its open atomic blocks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from embervault.ps.cuts import Holding, Stamp
from embervault.ps.folders import holding_of
from embervault.ps.security import FilePath
from embervault.ps.wire import Message, ok, unpack_attachments
from embervault.storage import StorageError, Store
from embervault.storage._settings import check_integer
from embervault.storage.protocol import CheckpointLike


def _attachments_of(requests: Sequence[Message]) -> dict[str, bytes | None]:
    """Of two workers' attachments of one name, the lower rank's stays."""
    attachments: dict[str, bytes | None] = {}
    for request in sorted(requests, key=lambda request: -request.fields["rank"]):
        attachments |= unpack_attachments(request)
    return attachments


class History:
    """Commits only what a client stamps. Its calls come one at a time."""

    def __init__(self, folder: FilePath, *, keep: int = 3, **options: Any) -> None:
        # With one version, a cut that only some shards finish would replace the one that counts.
        check_integer("keep", keep, 2)
        self._options = {"keep": keep, "autocommit": False, **options}
        self._open(folder)

    def _open(self, folder: FilePath) -> None:
        self.store = Store(folder, **self._options)
        self.changed = False  # since the newest version
        self.stamps = {kept.version: stamp for kept, stamp in holding_of(folder).versions}
        self._checkpoint: CheckpointLike | None = None
        self._blocks: list[AbstractContextManager[None]] = []

    def reopen(self) -> None:
        """Make a store whose device failed take writes again."""
        with suppress(StorageError):  # it reports the failure once more
            self.close()
        self._open(self.store.path)

    def close(self) -> None:
        """Close the store, at its newest version."""
        self.store.close()

    def holding(self) -> Holding:
        """The durable versions."""
        versions = [(kept, self.stamps.get(kept.version)) for kept in self.store.versions()]
        oldest_unnamed = next((kept.version for kept, _ in versions if not kept.name), 0)
        kept_numbers = {kept.version for kept, _ in versions}
        self.stamps = {
            n: stamp for n, stamp in self.stamps.items() if n >= oldest_unnamed or n in kept_numbers
        }
        return Holding(str(self.store.path), self.store.id, versions)

    def done(self) -> bool:
        """Whether the last checkpoint is durable."""
        return self._checkpoint is None or self._checkpoint.done()

    def wait(self, _: Sequence[Message] = ()) -> None:
        """Block until the last checkpoint is durable."""
        if self._checkpoint is not None:
            self._checkpoint.wait()

    def checkpoint(self, requests: Sequence[Message], left: Sequence[Message]) -> Message:
        """Start this shard's part of a cut, with the attachments of workers that `left` too."""
        args = requests[0].fields["args"]
        stamp = Stamp(**args["stamp"])
        attachments = _attachments_of([*requests, *left]) | stamp.attachment()
        self._checkpoint = self.store.checkpoint(args["name"], attachments)
        self._stamped(stamp)
        return ok(step=self.store.step)

    def pending(self, requests: Sequence[Message]) -> Message:
        """Say whether a cut with the attachments in `requests` would hold anything new."""
        stored, wanted = self.store.attachments, _attachments_of(requests)
        return ok(changed=self.changed or any(stored.get(k) != v for k, v in wanted.items()))

    def revert(self, requests: Sequence[Message]) -> None:
        """Copy a version as this shard's part of a new cut."""
        args = requests[0].fields["args"]
        self._revert(args["version"], Stamp(**args["stamp"]))

    def restore(self, requests: Sequence[Message]) -> None:
        """Return to the cut that counts, and undo changes of names that only some shards made."""
        args = requests[0].fields["args"]
        stamp = Stamp(**args["stamp"])
        if self.changed or args["version"] != self.store.version or not self.store.version:
            self._revert(args["version"], stamp)
        kept = {version.version for version in self.store.versions()}
        for version, name in args["names"]:
            if version in kept:
                self.store.release(version)
                if name is not None:
                    self.store.name_version(version, name)

    def name(self, requests: Sequence[Message]) -> None:
        """Name a version, or release it."""
        args = requests[0].fields["args"]
        if args["name"] is None:
            self.store.release(args["version"])
        else:
            self.store.name_version(args["version"], args["name"])

    def begin(self, _: Sequence[Message]) -> None:
        """Enter an atomic block."""
        block = self.store.atomic()
        block.__enter__()
        self._blocks.append(block)

    def end(self, requests: Sequence[Message]) -> None:
        """Leave the innermost block, and keep or undo it."""
        self._leave_block(requests[0].fields["args"]["keep"])

    @property
    def in_block(self) -> bool:
        """Whether an atomic block is open, whose thread then holds the store's lock."""
        return bool(self._blocks)

    def abandon_blocks(self) -> None:
        """Undo every open block."""
        while self._blocks:
            self._leave_block(keep=False)

    def _leave_block(self, keep: bool) -> None:
        if keep:
            self._blocks.pop().__exit__(None, None, None)
        else:
            self._blocks.pop().__exit__(InterruptedError, InterruptedError(), None)

    def _revert(self, version: int, stamp: Stamp) -> None:
        self.store.revert(version, attachments=stamp.attachment())
        self._stamped(stamp)

    def _stamped(self, stamp: Stamp) -> None:
        self.stamps[self.store.version] = stamp
        self.changed = False
