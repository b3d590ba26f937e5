"""Which columns of a click log are its label, counts and categories."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from embervault.tools.tabular import MISSING, Sheet, column_key, open_sheet

CRITEO_COUNTS = tuple(f"I{i}" for i in range(1, 14))
CRITEO_CATEGORIES = tuple(f"C{i}" for i in range(1, 27))
_CRITEO_HEADER = ("label", *CRITEO_COUNTS, *CRITEO_CATEGORIES)
COLUMNS_MAX = 2000
_SAMPLE_ROWS = 2000

# Wider than what is read as a number, so that 1,234 or $5 is refused, not taken as a category.
_LOOKS_NUMERIC = re.compile(
    r"[-+(\N{MINUS SIGN}$€£¥]{0,2}[.,]?\d[\d.,\s]*([eE][-+]?\d{1,3})?([-)%$€£¥]| [^\W\d]{1,3})?"
)
_WHOLE = re.compile(r"-?(\d+)(\.0)?")
_NAMES_A_CATEGORY = re.compile(
    r"c\d+|(.*[\W_])?(user|item|movie|product|ad|u)?id"
    r"|(.*[\W_])?(user|item|code|zip|key|type|category|class|group|pos|hour|weekday|month)"
)
_NAMES_THE_ROW = re.compile(r"id|row(_?id)?|index|unnamed:_0|__index_level_0__|1")


@dataclass(frozen=True)
class Columns:
    """Names as the first file spells them, in an order that does not depend on the file's."""

    label: str = "label"
    counts: tuple[str, ...] = CRITEO_COUNTS
    categories: tuple[str, ...] = CRITEO_CATEGORIES
    ignored: tuple[str, ...] = ()


def open_log(path: Path, label: str | None) -> Sheet:
    """Open a click log. One in Criteo's format, which has no header, gets Criteo's names."""
    sheet = open_sheet(path, header_with=label or "label", width_min=len(_CRITEO_HEADER))
    if sheet.header is None:
        if sheet.width != len(_CRITEO_HEADER):
            raise ValueError(
                f"{path} has {sheet.width} columns and no header with a column "
                f"{label or 'label'}: name the label with --label, or give Criteo's format "
                "(a label, 13 counts, 26 categories)"
            )
        sheet.header = _CRITEO_HEADER
    if sheet.width > COLUMNS_MAX:
        raise ValueError(f"{path} has {sheet.width:,} columns; the limit is {COLUMNS_MAX:,}")
    return sheet


def position_of(sheet: Sheet, name: str, advice: str = "") -> int:
    """Where the column `name` is."""
    position = sheet.find(name)
    if position is None:
        known = ", ".join(sheet.names[:50]) + (", ..." if sheet.width > 50 else "")
        raise ValueError(f"{sheet.path} has no column {name}{advice}. Its columns: {known}")
    return position


def _natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _sample(sheet: Sheet, positions: Sequence[int]) -> dict[int, list[str]]:
    """For each column, those of its first cells that hold something."""
    sample: dict[int, list[str]] = {position: [] for position in positions}
    wanted = _SAMPLE_ROWS
    for chunk in sheet.chunks():
        for position, cells in sample.items():
            text = chunk[:wanted].text(position).to_pylist()
            cells += [cell for cell in text if cell.lower() not in MISSING]
        wanted -= len(chunk)
        if wanted <= 0:
            break
    return sample


def _guess(name: str, cells: list[str], unnamed: bool) -> str:
    key = column_key(re.sub(r"(?<=[a-z])(?=I[dD]$)", "_", name))
    if re.fullmatch(r"i\d+", key) and not cells:
        return "counts"
    if (unnamed and not cells) or (_NAMES_THE_ROW.fullmatch(key) and len(set(cells)) == len(cells)):
        return "ignored"  # A row's own number would add a row to the table for every example.
    words = sum(not _LOOKS_NUMERIC.fullmatch(cell) for cell in cells)
    # A stray word among numbers is a mistake to report, not a reason to hash the numbers.
    if _NAMES_A_CATEGORY.fullmatch(key) or 2 * words >= len(cells) or words > 1 + len(cells) // 100:
        return "categories"
    digits = [whole[1] for whole in map(_WHOLE.fullmatch, cells) if whole]
    codes = sum(len(d) >= 8 or (len(d) > 1 and d.startswith("0")) for d in digits)
    return "categories" if 10 * codes > len(cells) else "counts"


def _named(sheet: Sheet, label: int, options: dict[str, Sequence[str]]) -> dict[int, str]:
    roles = {label: "label"}
    for role, lists in options.items():
        for names in lists:
            for name in [names] if sheet.find(names) is not None else names.split(","):
                if roles.setdefault(position := position_of(sheet, name), role) != role:
                    raise ValueError(f"column {name} is named as {roles[position]} and as {role}")
    return roles


def choose_columns(
    sheet: Sheet,
    label: str | None,
    counts: Sequence[str] = (),
    categories: Sequence[str] = (),
    ignored: Sequence[str] = (),
) -> Columns:
    """The roles that the options name, and a guess from the first rows for the other columns."""
    label_at = position_of(sheet, label or "label", "; name the label with --label")
    named = {"counts": counts, "categories": categories, "ignored": ignored}
    roles = _named(sheet, label_at, named)
    names = sheet.names
    keys = [column_key(name) for name in names]
    if set(keys) == {column_key(name) for name in _CRITEO_HEADER}:
        criteo = {i: "counts" if key[0] == "i" else "categories" for i, key in enumerate(keys)}
        roles = criteo | roles
    sample = _sample(sheet, [i for i in range(sheet.width) if i not in roles])
    header = sheet.header or ()
    roles |= {i: _guess(names[i], cells, not header[i]) for i, cells in sample.items()}
    if "categories" not in roles.values():
        whole = [
            i for i in sample if roles[i] == "counts" and all(map(_WHOLE.fullmatch, sample[i]))
        ]
        if not whole:
            raise ValueError(
                f"{sheet.path} has no categories to embed: name some with --categories"
            )
        roles |= dict.fromkeys(whole, "categories")
    order = sorted(roles, key=lambda i: _natural_order(keys[i]))
    by_role = {role: tuple(names[i] for i in order if roles[i] == role) for role in named}
    if not any(header[i] or sample.get(i, True) for i in order if roles[i] == "ignored"):
        by_role["ignored"] = ()
    return Columns(names[label_at], **by_role)
