"""One measured figure, beside its peer's and its target."""

from dataclasses import KW_ONLY, dataclass


def digits(value: float) -> str:
    """Three significant digits, or the whole number."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Cell:
    """A figure of ours, and what `peer` got in the same run.

    Attributes:
        target: With a peer, the least `ratio` that meets it: 2 for "twice as fast", `1 / 1.15`
            for "within 15%". With none, the bound on `ours`, in `unit`.
        higher_is_better: True for a rate, false for a time or a size.
    """

    name: str
    ours: float
    unit: str
    _: KW_ONLY
    peer: str | None = None
    theirs: float | None = None
    target: float | None = None
    higher_is_better: bool = False
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """How many times better than the peer we are."""
        if self.theirs is None:
            return None
        return self.ours / self.theirs if self.higher_is_better else self.theirs / self.ours

    @property
    def met(self) -> bool | None:
        """Whether the target, if there is one, is met."""
        if self.target is None:
            return None
        if self.ratio is not None:
            return self.ratio >= self.target
        return self.ours >= self.target if self.higher_is_better else self.ours <= self.target

    @property
    def is_race(self) -> bool:
        """Whether we set out to beat the peer, not to come close to a limit."""
        return self.theirs is not None and (self.target or 0) >= 1

    def columns(self) -> list[str]:
        """The cell in words, under `HEADINGS`."""
        return [
            self.name,
            self._amount(self.ours),
            "" if self.theirs is None else f"{self.peer}: {self._amount(self.theirs)}",
            "" if self.ratio is None else f"{self.ratio:.2f}x",
            self._verdict(),
            self.note,
        ]

    def _amount(self, value: float) -> str:
        return f"{digits(value)} {self.unit}".strip()

    def _verdict(self) -> str:
        if self.target is None:
            return ""
        if self.ratio is not None:
            bound = f"≥ {self.target:.3g}x"
        else:
            bound = f"{'≥' if self.higher_is_better else '≤'} {self._amount(self.target)}"
        return f"{bound}, {'met' if self.met else '**missed**'}"


HEADINGS = ("Case", "EmberVault", "Peer", "Ratio", "Target", "Note")
