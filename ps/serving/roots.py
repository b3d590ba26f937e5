"""Keeps the URLs that clients name inside a configured root."""

import re
from pathlib import Path

from embervault.storage.pieces.destination import Destination
from embervault.storage.pieces.places import LocalPlace, place_at

_SEGMENT = re.compile(r"[\w@+=,~ -][\w@+=,~ .-]*")
_URL_LENGTH_MAX = 2048


class OutsideRootError(ValueError):
    """A URL does not lie under the model root."""


class ModelRoot:
    """A folder or URL under which models may be loaded."""

    def __init__(self, url: str) -> None:
        self._place = place_at(url)
        self._url = self._place.label() if isinstance(self._place, LocalPlace) else url.rstrip("/")

    def relative(self, url: str) -> str:
        """The path under the root of `url`, which may be that path already."""
        label = self._place.label().rstrip("/")
        path = url.removeprefix("file://") if isinstance(self._place, LocalPlace) else url
        path = path.removeprefix(f"{label}/").rstrip("/")
        # No dots, schemes, chained protocols, queries or escapes: nothing that a filesystem reads.
        inside = len(url) <= _URL_LENGTH_MAX and all(map(_SEGMENT.fullmatch, path.split("/")))
        if inside and isinstance(self._place, LocalPlace):
            inside = Path(self._url, path).resolve().is_relative_to(Path(self._url).resolve())
        if not inside:
            raise OutsideRootError(f"{url[:200]!r} is not a plain path under the model root")
        return path

    def destination(self, url: str) -> Destination:
        """The destination that `url` names."""
        return Destination(f"{self._url}/{self.relative(url)}")
