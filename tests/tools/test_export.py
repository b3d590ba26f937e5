"""Exports, checked with each format's own reader."""

import csv
import gzip
import json
import resource
import tracemalloc
import zipfile

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import safetensors.numpy
from gensim.models import KeyedVectors
from support.command import run
from support.sample_stores import IDS, contents_at, gradients, trained_store, weights_at

from embervault.storage import SGD, Adagrad, Lifecycle, Store, hash_text
from embervault.tools import export_table, get_rows, import_table, streams

WITH_STATE = ["parquet", "safetensors", "npz", "csv", "tsv"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return trained_store(tmp_path_factory.mktemp("export") / "run")


def read_back(path):
    """Keys and rows, by a reader that knows nothing of EmberVault."""
    if path.suffix in (".npz", ".safetensors"):
        arrays = np.load(path) if path.suffix == ".npz" else safetensors.numpy.load_file(path)
        return arrays["ids"].tolist(), arrays["rows"].tolist()
    if path.suffix == ".parquet":
        table = pyarrow.parquet.read_table(path)
        return table["id"].to_pylist(), table["row"].to_pylist()
    if path.suffix in (".vec", ".txt"):
        vectors = KeyedVectors.load_word2vec_format(path, no_header=path.suffix == ".txt")
        return list(map(int, vectors.index_to_key)), vectors.vectors.tolist()
    options = pyarrow.csv.ParseOptions(delimiter="," if path.suffix == ".csv" else "\t")
    table = pyarrow.csv.read_csv(path, parse_options=options)
    rows = np.array([table[name] for name in table.column_names if name.startswith("row_")]).T
    return table["id"].to_pylist(), rows.astype(np.float32).tolist()


@pytest.mark.parametrize("suffix", [*WITH_STATE, "vec", "txt"])
@pytest.mark.parametrize("version", [None, "start"])
def test_a_formats_own_reader_gets_the_exact_rows(store, tmp_path, suffix, version):
    path = tmp_path / f"items.{suffix}"
    chosen = ["--version", version] if version else []
    result = run("export", store, "items", path, "--json", *chosen).json
    ids, rows = read_back(path)
    assert dict(zip(ids, rows, strict=True)) == weights_at(store, "items", version)
    assert result["rows"] == len(ids) == (200 if version else 296)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", [*WITH_STATE, "csv.gz"])
def test_state_makes_the_round_trip_bit_for_bit(store, tmp_path, suffix):
    path = tmp_path / f"users.{suffix}"
    assert run("export", store, "users", path, "--state").code == 0
    assert run("import", tmp_path / "new", "users", path).code == 0
    (*clock, _, old), (*new_clock, _, new) = contents_at(store), contents_at(tmp_path / "new")
    assert new["users"][:3] == old["users"][:3]
    assert new_clock == clock == [2, 4]


@pytest.mark.parametrize("suffix", ["parquet", "safetensors", "npz", "csv"])
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_every_row_type_makes_the_round_trip(tmp_path, suffix, dtype):
    with Store(tmp_path / "old") as old:
        old.table("t", 3, dtype=dtype, optimizer=Adagrad(0.1)).push(IDS, gradients(IDS, 3))
    export_table(tmp_path / "old", "t", tmp_path / f"t.{suffix}", state=True)
    import_table(tmp_path / "new", "t", tmp_path / f"t.{suffix}")
    assert contents_at(tmp_path / "new") == contents_at(tmp_path / "old")


@pytest.mark.parametrize("suffix", ["parquet", "safetensors", "npz", "csv", "vec"])
@pytest.mark.parametrize(("rows", "dim"), [(0, 4), (1, 1), (5000, 37)])
def test_any_number_of_batches(tmp_path, monkeypatch, suffix, rows, dim):
    monkeypatch.setattr(streams, "_BATCH_BYTES", 9000)
    ids, path = np.arange(rows) * 7, tmp_path / f"t.{suffix}"
    with Store(tmp_path / "old") as old:
        old.table("t", dim).assign(ids, gradients(ids, dim))
    export_table(tmp_path / "old", "t", path, allow=np.arange(7 * rows))
    keys, values = read_back(path)
    assert keys == ids.tolist()
    assert values == gradients(ids, dim).tolist()
    import_table(tmp_path / "new", "t", path)
    assert weights_at(tmp_path / "new", "t") == weights_at(tmp_path / "old", "t")


def test_slots_and_counters_are_plain_arrays(store, tmp_path):
    for suffix in "npz", "safetensors":
        export_table(store, "users", tmp_path / f"u.{suffix}", state=True)
    assert zipfile.ZipFile(tmp_path / "u.npz").testzip() is None
    for arrays in (
        np.load(tmp_path / "u.npz"),
        safetensors.numpy.load_file(tmp_path / "u.safetensors"),
    ):
        with Store(store, readonly=True) as reader:
            records = reader.table("users").pull_records(arrays["ids"]).records
        for name in "momentum", "velocity", "count", "last_step", "click":
            np.testing.assert_array_equal(arrays[name], records[name])


def test_without_state_there_are_only_ids_and_rows(store, tmp_path):
    export_table(store, "users", tmp_path / "u.npz")
    assert np.load(tmp_path / "u.npz").files == ["ids", "rows"]
    refused = run("export", store, "users", tmp_path / "u.vec", "--state")
    assert (refused.code, "no place for optimizer state" in refused.err) == (2, True)


WORDS = ["the", "Straße", "東京", "1990", "=1+1", "'=x", "-", '"', "a,b", "<b>", "nan", "id"]


@pytest.fixture
def worded(tmp_path):
    vectors = KeyedVectors(4)
    vectors.add_vectors(WORDS, gradients(WORDS, 4))
    vectors.save_word2vec_format(tmp_path / "in.vec")
    import_table(tmp_path / "words", "w", tmp_path / "in.vec")
    return tmp_path / "words"


def test_gensim_gets_the_words_back(worded, tmp_path):
    export_table(worded, "w", tmp_path / "out.vec.gz")
    assert gzip.decompress((tmp_path / "out.vec.gz").read_bytes()).startswith(b"12 4\n")
    vectors = KeyedVectors.load_word2vec_format(tmp_path / "out.vec.gz")
    np.testing.assert_array_equal(vectors[WORDS], gradients(WORDS, 4))


@pytest.mark.parametrize("suffix", [*WITH_STATE, "vec", "txt"])
def test_words_pass_through_every_format(worded, tmp_path, suffix):
    export_table(worded, "w", tmp_path / f"out.{suffix}")
    import_table(tmp_path / "again", "w", tmp_path / f"out.{suffix}")
    assert contents_at(tmp_path / "again") == contents_at(worded)


def test_words_are_text_for_other_readers(worded, tmp_path):
    expected = dict(zip(hash_text(WORDS).tolist(), WORDS, strict=True))
    for suffix in "parquet", "npz", "csv":
        export_table(worded, "w", tmp_path / f"w.{suffix}")
    columns = pyarrow.parquet.read_table(tmp_path / "w.parquet").to_pydict()
    assert dict(zip(columns["id"], columns["word"], strict=True)) == expected
    arrays = np.load(tmp_path / "w.npz")
    assert dict(zip(arrays["ids"].tolist(), arrays["words"], strict=True)) == expected
    with (tmp_path / "w.csv").open(encoding="utf-8") as file:
        cells = {row["word"] for row in csv.DictReader(file)}
    assert cells == set(WORDS) - {"=1+1", "'=x", "-"} | {"'=1+1", "''=x", "'-"}


def test_a_word_that_would_break_a_vector_file_is_refused(tmp_path):
    (tmp_path / "w.csv").write_text('word,a,b\n"two\nlines",1,2\n')
    import_table(tmp_path / "s", "w", tmp_path / "w.csv")
    assert "cannot hold the word" in run("export", tmp_path / "s", "w", tmp_path / "w.vec").err
    assert not list(tmp_path.glob("w.vec*"))


@pytest.mark.parametrize(
    "text",
    [
        "9007199254740993\n-1\n77\n-1\n",
        "\ufeffItem ID\r\n 9007199254740993 \r\n\r\n-1\r\n77",
        "Wanted\n\nnote;ID\na;9007199254740993\nb;18446744073709551615\n",
    ],
)
def test_allow_list(store, tmp_path, text):
    (tmp_path / "allow.csv").write_bytes(text.encode())
    run("export", store, "items", tmp_path / "a.npz", "--allow", tmp_path / "allow.csv")
    assert read_back(tmp_path / "a.npz")[0] == [-1, 2**53 + 1]


def test_allow_list_of_words(worded, tmp_path):
    (tmp_path / "allow.txt").write_text('a,b\n1990\n"\nid\nunknown\n')
    export_table(worded, "w", tmp_path / "a.npz", allow=tmp_path / "allow.txt")
    assert set(np.load(tmp_path / "a.npz")["words"]) == {"a,b", "1990", '"', "id"}


@pytest.mark.parametrize(
    "options", [{"optimizer": Adagrad(0.1)}, {"optimizer": SGD(), "lifecycle": Lifecycle()}]
)
def test_hottest_rows_come_first(tmp_path, options):
    with Store(tmp_path / "s") as store:
        table = store.table("t", 2, **options)
        for pushes in range(20):  # Id i is pushed i + 1 times.
            table.push(np.arange(pushes, 20), np.ones((20 - pushes, 2)))
    run("export", tmp_path / "s", "t", tmp_path / "hot.npz", "--hottest", 3)
    assert read_back(tmp_path / "hot.npz")[0] == [19, 18, 17]
    export_table(tmp_path / "s", "t", tmp_path / "both.npz", hottest=2, allow=[1, 5, 7, 99])
    assert read_back(tmp_path / "both.npz")[0] == [7, 5]


def test_hottest_needs_a_measure(worded, tmp_path):
    refused = run("export", worded, "w", tmp_path / "hot.npz", "--hottest", 3)
    assert (refused.code, "does not record which rows are hot" in refused.err) == (2, True)


def test_all_tables_stay_inside_the_folder(tmp_path):
    names = ["plain", "../up", ".hidden", "a/b%2F", "größe.v2"]
    with Store(tmp_path / "old") as store:
        for seed, name in enumerate(names):
            store.table(name, 2, optimizer=Adagrad()).push(IDS, gradients(IDS, 2, seed))
    assert run("export", tmp_path / "old", "--all", tmp_path / "out", "--state").code == 0
    assert len(list((tmp_path / "out").glob("[!.]*.parquet"))) == len(names)
    assert run("import", tmp_path / "new", "--all", tmp_path / "out").code == 0
    assert contents_at(tmp_path / "new") == contents_at(tmp_path / "old")


def test_no_file_is_replaced_unasked_or_left_half_written(store, tmp_path):
    path = tmp_path / "items.npz"
    path.write_text("mine")
    refused = run("export", store, "items", path)
    assert (refused.code, "--force" in refused.err) == (2, True)

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_table(store, "items", path, force=True, progress=interrupt)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "mine")
    assert run("export", store, "items", path, "--force").code == 0
    assert len(np.load(path)["ids"]) == 296


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["item", "a.npz"], "the tables are: items, users"),
        (["items", "a.xlsx"], "The formats are csv"),
        (["items", "a.npz.gz"], "cannot be compressed"),
        (["items", "nowhere/a.npz"], "does not exist"),
        (["items", "a.npz", "--version", "9"], "the kept versions are: 1, 2"),
    ],
)
def test_bad_arguments(store, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    refused = run("export", store, *arguments)
    assert (refused.code, list(tmp_path.iterdir())) == (2, [])
    assert message in refused.err


def test_settings_travel_as_json(store, tmp_path):
    export_table(store, "users", tmp_path / "u.parquet", state=True)
    settings = json.loads(
        pyarrow.parquet.read_schema(tmp_path / "u.parquet").metadata[b"embervault"]
    )
    assert (settings["pushes"], settings["spec"]["optimizer"]["kind"]) == (3, "Adam")


@pytest.mark.parametrize("suffix", ["npz", "safetensors", "parquet", "csv", "vec"])
def test_a_write_that_fails_leaves_nothing(store, tmp_path, suffix):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        outcome = run("export", store, "items", tmp_path / f"a.{suffix}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (outcome.code, list(tmp_path.iterdir())) == (4, [])


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_memory_does_not_follow_the_size_of_the_table(tmp_path, suffix):
    ids, path = np.arange(4096), tmp_path / f"t.{suffix}"
    with Store(tmp_path / "old", cache_bytes=2**23) as old:
        for start in range(0, 2**16, len(ids)):
            old.table("t", 512).assign(start + ids, np.full((len(ids), 512), start, np.float32))
    tracemalloc.start()
    try:
        export_table(tmp_path / "old", "t", path)
        assert import_table(tmp_path / "new", "t", path).rows == 2**16
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_another_name_keeps_the_rows_of_unseen_ids(store, tmp_path):
    export_table(store, "items", tmp_path / "a.npz")
    import_table(tmp_path / "new", "renamed", tmp_path / "a.npz")
    (old,), (new,) = get_rows(store, "items", [5]), get_rows(tmp_path / "new", "renamed", [5])
    assert (old.stored, old.weights.tolist()) == (False, new.weights.tolist())
