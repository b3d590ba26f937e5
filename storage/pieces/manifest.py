"""The manifest of a piece: a small JSON file whose appearance commits the piece."""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from embervault.storage.errors import CorruptionError, StorageError
from embervault.storage.spec import TableSpec

FORMAT = 1
MODEL_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")

Purpose = Literal["backup", "model"]
Role = Literal["rows", "baseline"]


class PieceError(CorruptionError):
    """A piece is missing, repeated, damaged or foreign. The message names it."""


class Cursor(NamedTuple):
    """The version of one source store that a piece was made from."""

    store: str
    version: int
    time: float  # tells apart the versions of two copies of one folder


class Part(NamedTuple):
    """One store folder inside a piece."""

    folder: str
    shard: int
    role: Role
    files: dict[str, int]  # sizes by name


@dataclass(frozen=True)
class Piece:
    """A base (all rows) or a delta (what changed since `parent`).

    `number` counts the destination's pieces, and is the version that replicas report.
    `version`, `name` and `step` are those of the source's checkpoint.
    """

    purpose: Purpose
    model: str
    number: int
    id: str
    parent: str | None
    base: int  # the number of the base that this piece builds on, or its own
    version: int
    name: str | None
    step: int
    day: int
    time: float
    cursors: tuple[Cursor, ...]
    tables: dict[str, TableSpec]
    settings: str  # a digest of the filters
    reason: str | None = None  # why this is a base
    rows: int = 0
    deleted: int = 0
    parts: tuple[Part, ...] = ()

    @property
    def kind(self) -> Literal["base", "delta"]:
        """Whether the piece stands alone."""
        return "base" if self.parent is None else "delta"

    @property
    def folder(self) -> str:
        """Where the parts lie. The id keeps two writers, and a failed attempt, apart."""
        return f"{self.number:06}-{self.id}"

    @property
    def size(self) -> int:
        """Bytes at the destination."""
        return sum(sum(part.files.values()) for part in self.parts)

    def stamp(self, folder: str) -> bytes:
        """What the part in `folder` carries as an attachment, to tie it to this piece."""
        names = "model", "number", "id", "parent"
        return json.dumps({**{n: getattr(self, n) for n in names}, "part": folder}).encode()

    def summary(self) -> dict[str, Any]:
        """The facts that commands print."""
        names = "model", "number", "kind", "version", "name", "step", "time"
        return {n: getattr(self, n) for n in (*names, "rows", "deleted", "size", "reason")}

    def encode(self) -> bytes:
        """The manifest's bytes."""
        body = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        body["tables"] = {name: spec.to_json() for name, spec in self.tables.items()}
        return json.dumps({"format": FORMAT, "sha256": _digest(body), "piece": body}).encode()

    @classmethod
    def decode(cls, data: bytes, where: str) -> Self:
        """The inverse of `encode`. `where` names the file in errors."""
        try:
            stored = json.loads(data)
            body = stored["piece"]
            if stored["sha256"] != _digest(body):
                raise ValueError("its checksum does not match")
            if stored["format"] != FORMAT:
                raise StorageError(f"{where} has format {stored['format']}: upgrade EmberVault")
            body["cursors"] = tuple(Cursor(*cursor) for cursor in body["cursors"])
            body["parts"] = tuple(Part(*part) for part in body["parts"])
            body["tables"] = {n: TableSpec.from_json(spec) for n, spec in body["tables"].items()}
            piece = cls(**body)
            piece._check_names()
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise PieceError(f"{where} is damaged: {error}") from error
        return piece

    def _check_names(self) -> None:
        """These become paths on the reader's machine."""
        names = [self.folder, *(n for part in self.parts for n in (part.folder, *part.files))]
        for name in names:
            if not _PLAIN_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not a plain file name")


def check_model_id(model: str) -> str:
    """Return `model`, which must be fit to stand in a URL."""
    if not MODEL_ID.fullmatch(model):
        raise ValueError(
            f"a model id is up to 128 letters, digits, '_', '.' and '-', not {model[:140]!r}"
        )
    return model


def _digest(body: object) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
