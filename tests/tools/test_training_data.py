import tracemalloc

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import scipy.stats
from support.command import run
from support.training import CRITEO_HEADER, criteo_rows, write_rows

from embervault.storage import hash_text
from embervault.tools.tabular import delimited
from embervault.tools.training.columns import Columns, choose_columns, open_log
from embervault.tools.training.examples import batches, survey
from embervault.tools.training.generated import Generated
from embervault.tools.training.logs import Logs
from embervault.tools.training.scores import Scores

ROWS = criteo_rows(120)


def logs_of(*paths, label=None, **roles):
    sheets = [open_log(path, label) for path in paths]
    return Logs(sheets, choose_columns(sheets[0], label, **roles))


def everything(pieces):
    return [np.concatenate(arrays) for arrays in zip(*pieces, strict=True)]


def test_criteo_cells_become_labels_counts_and_salted_hashes(tmp_path):
    ids, counts, labels = everything(logs_of(write_rows(tmp_path / "a.tsv", ROWS)).read())
    assert labels.tolist() == [int(row[0]) for row in ROWS]
    assert counts.tolist() == [[int(cell or 0) for cell in row[1:14]] for row in ROWS]
    for i in range(26):
        assert (ids[:, i] == hash_text([row[14 + i] for row in ROWS], salt=f"c{i + 1}")).all()


def test_the_same_values_in_other_files_are_the_same_data(tmp_path):
    expected = survey(logs_of(write_rows(tmp_path / "a.tsv", ROWS)))
    header = [name.swapcase() for name in CRITEO_HEADER]
    first = write_rows(tmp_path / "b.csv", [row[::-1] for row in [header, *ROWS[:50]]], ";")
    second = write_rows(tmp_path / "c.csv", [CRITEO_HEADER, *ROWS[50:]], ",")
    as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(CRITEO_HEADER[14:], "string"))
    table = pyarrow.csv.read_csv(second, convert_options=as_text)
    pyarrow.parquet.write_table(table, tmp_path / "c.parquet")
    assert survey(logs_of(first, second)) == expected
    assert survey(logs_of(first, tmp_path / "c.parquet")) == expected
    assert survey(logs_of(second, first)) != expected


@pytest.mark.parametrize(("start", "stop", "size"), [(0, 108, 16), (47, 53, 4), (108, 120, 500)])
def test_batches_do_not_depend_on_blocks_or_files(tmp_path, monkeypatch, start, stop, size):
    whole = everything(logs_of(write_rows(tmp_path / "a.tsv", ROWS)).read())
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2000)
    parts = logs_of(write_rows(tmp_path / "b", ROWS[:50]), write_rows(tmp_path / "c", ROWS[50:]))
    for _ in range(2):  # The second time, it knows which files to skip.
        cut = list(batches(parts, start, stop, size))
        assert [b.size for b in cut] == [min(size, stop - i) for i in range(start, stop, size)]
        for got, expected in zip(everything(cut), whole, strict=True):
            assert (got == expected[start:stop]).all()


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2**17)
    logs = logs_of(write_rows(tmp_path / "a.tsv", ROWS * 300))
    tracemalloc.start()
    try:
        assert survey(logs).examples == 36_000
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "a.tsv").stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_a_file_that_changes_under_the_run_is_refused(tmp_path):
    logs = logs_of(write_rows(tmp_path / "a.tsv", ROWS))
    write_rows(tmp_path / "a.tsv", ROWS[1:])
    with pytest.raises(ValueError, match="changed while it was being read"):
        survey(logs)


@pytest.fixture
def shop(tmp_path):
    header = ["id", "Bought", "userId", "price", "visits", "city", "zone", "stamp", "paid"]
    rows = [
        [2**63 + i, ["no", "TRUE"][i % 2], i % 7, i / 4, i % 5 or "NA", "ab"[i % 2], f"0{i % 3}",
         14102100 + i % 2, i % 3]
        for i in range(30)
    ]  # fmt: skip
    return write_rows(tmp_path / "shop.csv", [header, *rows], ",")


def test_columns_are_guessed(shop):
    logs = logs_of(shop, label="bought")
    categories = ("city", "stamp", "userId", "zone")
    assert logs.columns == Columns("Bought", ("paid", "price", "visits"), categories, ("id",))
    assert everything(logs.read())[2].tolist() == [0, 1] * 15


def test_options_override_the_guess(shop):
    roles = {"counts": ["zone"], "categories": ["id,VISITS"], "ignored": ["city", "stamp,paid"]}
    assert logs_of(shop, label="bought", **roles).columns == Columns(
        "Bought", ("price", "zone"), ("id", "userId", "visits"), ("city", "paid", "stamp")
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "no column label; name the label with --label. Its columns: id, Bought"),
        (["--label", "paid"], "line 4: column paid holds '2', but a label is 0 or 1"),
        (["--label", "bought", "--counts", "city"], "line 2: column city holds 'a', not a plain"),
        (["--label", "bought", "--ignore", "town"], "has no column town"),
        (["--label", "bought", "--counts", "bought"], "named as label and as counts"),
        (["--label", "bought", "--examples", "50"], "takes no FILE"),
        (["--label", "bought", "--learning-rate", "nan"], "must be a number above 0"),
        (["--label", "bought", "--servers", "localhost:1"], "--store does not go with --servers"),
    ],
)
def test_bad_options_are_refused_before_a_store_is_made(shop, tmp_path, options, message):
    outcome = run("train", shop, "--store", tmp_path / "run", *options)
    assert outcome.code == 2 and message in outcome.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS, ROWS[0][:-3]], "line 121: 37 fields where 40 are expected"),
        ([*ROWS[:6], ["1", "lots", *ROWS[0][2:]], *ROWS], "line 7: column I1 holds 'lots'"),
        ([*ROWS, ["", *ROWS[0][1:]]], "line 121: column label holds nothing"),
        ([row[1:] for row in ROWS], "has 39 columns and no header"),
        (ROWS[:9], "has 9 examples"),
    ],
)
def test_bad_data_is_refused_before_a_store_is_made(tmp_path, rows, message):
    outcome = run("train", write_rows(tmp_path / "a.tsv", rows), "--store", tmp_path / "run")
    assert outcome.code == 2 and message in outcome.err
    assert not (tmp_path / "run").exists()


def test_generated_data_follows_from_the_seed_and_position():
    whole = everything(Generated(9000, 1).read())
    for got, expected in zip(everything(Generated(9000, 1).read(8100)), whole, strict=True):
        assert len(got) == 900 and (got == expected[8100:]).all()
    assert survey(Generated(100, 1)) != survey(Generated(100, 2))


def test_scores_match_their_definitions():
    random = np.random.default_rng(0)
    labels = (random.random(5000) < 0.3).astype(np.float32)
    logits = np.round(random.normal(labels - 1, 2), 1).astype(np.float32)
    scores = Scores()
    for part in np.array_split(np.arange(5000), 7):
        scores.add(labels[part], logits[part])
    clicks, others = logits[labels == 1], logits[labels == 0]
    wins = scipy.stats.mannwhitneyu(clicks.astype(float), others.astype(float)).statistic
    assert scores.auc == pytest.approx(wins / len(clicks) / len(others), abs=1e-12)
    chances = 1 / (1 + np.exp(-logits.astype(float)))
    assert scores.logloss == pytest.approx(-np.log(np.where(labels, chances, 1 - chances)).mean())


def test_auc_needs_both_labels():
    scores = Scores()
    scores.add(np.ones(3, np.float32), np.zeros(3, np.float32))
    assert scores.auc is None
