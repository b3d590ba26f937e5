import csv
import gzip
import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embervault.storage import hash_text
from embervault.tools.tabular import delimited, open_sheet

CLEAN = "id,city,price\n1,Oslo,2.5\n2,Bern,\n3,,-4\n"
ROWS = [("1", "Oslo", "2.5"), ("2", "Bern", ""), ("3", "", "-4")]


@pytest.fixture
def sheet_of(tmp_path):
    def make(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return open_sheet(path, **options)

    return make


def rows_of(sheet):
    return [
        row
        for chunk in sheet.chunks()
        for row in zip(*(chunk.text(i).to_pylist() for i in range(sheet.width)), strict=True)
    ]


def column_of(sheet, method, column, **options):
    return np.concatenate([getattr(chunk, method)(column, **options) for chunk in sheet.chunks()])


SAVED_OTHERWISE = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte order mark": "\ufeff" + CLEAN,
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.split()),
    "title": "Prices\n\n" + CLEAN,
    "padded title": "Prices,,\n,,\n" + CLEAN,
    "separator hint": "sep=,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
}


@pytest.mark.parametrize("form", SAVED_OTHERWISE)
def test_a_file_saved_otherwise_reads_the_same(sheet_of, form):
    sheet = sheet_of(SAVED_OTHERWISE[form])
    assert sheet.header == ("id", "city", "price")
    assert rows_of(sheet) == ROWS


def test_compressed_and_parquet_files_read_the_same(sheet_of, tmp_path):
    assert rows_of(sheet_of(gzip.compress(CLEAN.encode()), "table.CSV.GZ")) == ROWS
    table = pa.table({"id": [1, 2, 3], "city": ["Oslo", "Bern", None], "price": [2.5, None, -4]})
    pyarrow.parquet.write_table(table, tmp_path / "part-0")
    sheet = open_sheet(tmp_path / "part-0")
    assert rows_of(sheet) == ROWS
    assert column_of(sheet, "numbers", 2, missing=0).tolist() == [2.5, 0, -4]
    with pytest.raises(ValueError, match=r"row 1: column price .* a float"):
        column_of(sheet, "ids", 2)


def test_a_named_column_finds_the_header(sheet_of):
    sheet = sheet_of("Place,Place,Money\n" + CLEAN.upper(), header_with="price")
    assert (sheet.skipped, sheet.find(" Price"), sheet.find("cost")) == ((1,), 2, None)


def test_a_short_first_row_is_no_title(sheet_of):
    with pytest.raises(ValueError, match="line 1: 1 fields where 4 are expected"):
        rows_of(sheet_of("1\n2,3,4,5\n6,7,8,9\n"))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.text('ab"é\n,', max_size=5).map("<{}>".format), min_size=1, max_size=30),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(24, 90),
)
def test_cells_and_lines_survive_any_block_boundary(tmp_path_factory, words, line_end, block):
    text = io.StringIO(newline="")
    writer = csv.writer(text, lineterminator=line_end)
    writer.writerow(["n", "word"])
    lines = []
    for number, word in enumerate(words):
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow([number, word])
    path = tmp_path_factory.getbasetemp() / "blocks.csv"
    path.write_bytes(text.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK_BYTES", block)
        sheet = open_sheet(path)
        assert [word for _, word in rows_of(sheet)] == words
        assert np.concatenate([chunk.lines for chunk in sheet.chunks()]).tolist() == lines


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"4,Rome", "2 fields where 3 are expected"),
        (b"4,Rome,1,9", "4 fields where 3 are expected"),
        (b"4,K\xf6ln,1", "the text is not UTF-8"),
        (b'4,Rome,"1', "a quote is left open"),
        (b'4,"Rome,1\n5,Riga",1', "a quote is left open"),
        (b"4,Rome,cheap", "column price holds 'cheap', not a plain number"),
        (b'4,Rome,"1,234"', "column price holds '1,234', not a plain number"),
        (b"4,Rome,1e39", "column price holds '1e39', not a finite float32"),
        (b"4," + b"x" * 5_000_000, "the row is longer than"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_bad_line_is_named_by_its_number(sheet_of, line, message):
    above = b'Title\n\nid,city,price\n1,"Os\nlo",2\n\n' + b"2,Bern,3\n" * 300
    with pytest.raises(ValueError, match=re.escape(f"table.csv, line 307: {message}")):
        column_of(sheet_of(above + line + b"\n6,Bonn,1\n"), "numbers", 2, missing=0)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"\n \n", "a.csv", "is empty"),
        (CLEAN.encode("utf-16"), "a.csv", "neither UTF-8 text nor Parquet"),
        (b"PAR1\x15 cut short", "a.parquet", "cannot be read"),
        (gzip.compress(CLEAN.encode())[:-12], "a.csv.gz", "cannot be read"),
    ],
)
def test_a_file_that_is_no_table_is_named(sheet_of, content, name, message):
    with pytest.raises(ValueError, match=f"{name}.* {message}"):
        rows_of(sheet_of(content, name))


def test_numbers_in_other_spellings(sheet_of):
    sheet = sheet_of("n,x\n1,1e2\n2,+3\n3,N/A\n4,\N{MINUS SIGN}2\n5,NaN\n")
    assert column_of(sheet, "numbers", 1, missing=7).tolist() == [100, 3, 7, -2, 7]
    with pytest.raises(ValueError, match="line 4: column x holds 'N/A'"):
        column_of(sheet, "numbers", 1)
    assert column_of(sheet_of("n;x\n1;0,5\n2;1,250\n"), "numbers", 1).tolist() == [0.5, 1.25]
    assert column_of(sheet_of("n;x\n1;0.5\n2;1.250\n"), "numbers", 1).tolist() == [0.5, 1.25]
    assert column_of(sheet_of("n\tx\n1\t5.000\n2\t1.250\n"), "numbers", 1).tolist() == [5, 1.25]
    for text in "n;x\n1;5\n2;1.250\n", "n\tx\n1\t5\n2\t1.250\n":
        with pytest.raises(ValueError, match=r"line 3: .*'1\.250', whose point may mark thousands"):
            column_of(sheet_of(text), "numbers", 1)


def test_ids_are_exact(sheet_of):
    sheet = sheet_of(f"id\n-1\n{2**53 + 1}\n{2**64 - 2}\n{-(2**63)}\n12.0\n")
    assert column_of(sheet, "ids", 0).tolist() == [-1, 2**53 + 1, -2, -(2**63), 12]


@pytest.mark.parametrize("cell", ["1.23457E+18", "1.5", "0x10", str(2**64), f"{2**60}.0", "1.000"])
def test_an_inexact_id_is_refused(sheet_of, cell):
    with pytest.raises(ValueError, match=re.escape(f"line 3: column id holds '{cell}'")):
        column_of(sheet_of(f"id\n1\n{cell}\n"), "ids", 0)


def test_categories_hash_as_the_public_hash_of_their_plain_form(sheet_of):
    sheet = sheet_of("n,c\n1, e\u0301 \n2,12.0\n3,\n4,1.10\n")
    expected = hash_text(["\xe9", "12", "", "1.10"], salt="c")
    assert column_of(sheet, "category_hashes", 1, salt="c").tolist() == expected.tolist()
    with pytest.raises(ValueError, match=r"line 2: .* a spreadsheet has rounded"):
        column_of(sheet_of("n,c\n1,1.00001E+18\n"), "category_hashes", 1, salt="c")
