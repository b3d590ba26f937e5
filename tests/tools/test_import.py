"""Imports of files that other programs wrote, and of files with something wrong."""

import gzip

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import safetensors.numpy
from gensim.models import KeyedVectors
from support.command import run
from support.sample_stores import IDS, contents_at, gradients, trained_store, weights_at

from embervault.storage import SGD, Adagrad, Store, hash_text
from embervault.tools import export_table, import_table

BIG = 2**53 + 1
ROWS = np.array([[0.5, -1.25], [2.0, 3.0]], np.float32)
EXPECTED = {BIG: [0.5, -1.25], -7: [2.0, 3.0]}


def imported(tmp_path, name, *options, text=None):
    if text is not None:
        (tmp_path / name).write_bytes(text.encode())
    outcome = run("import", tmp_path / "s", "t", tmp_path / name, *options)
    assert outcome.code == 0, outcome.err
    return weights_at(tmp_path / "s", "t")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", f"id,x,y\n{BIG},0.5,-1.25\n-7,2,3\n"),
        ("a.csv", f"{BIG},0.5,-1.25\n-7,2,3"),
        ("a.CSV", f"\ufeffMy vectors\r\n\r\nID;X;Y\r\n{BIG};0,5;-1,25\r\n;;\r\n-7;2;3\r\n"),
        ("a.csv", f",item_id,0,1\n0,{BIG},0.5,-1.25\n1,-7,2,3\n"),
        ("a.csv", f"id,Remarks,x,y\n{BIG},fine,0.5,-1.25\n-7,,2,3\n"),
        ("a.csv", f",0,1\n{BIG},0.5,-1.25\n-7,2,3\n"),
        ("a.csv", f"e1,e0,id\n-1.25,0.5,{BIG}\n3,2,-7\n"),
        ("a.tsv", f'"id"\t"x"\t"y"\n"{BIG}"\t 5e-1\t-1.25\n{2**64 - 7}\t2\t3\n'),
        ("a.vec", f"2 2\n{BIG} 0.5 -1.25 \n-7 2 3 \n"),
        ("a.txt", f"\ufeff{BIG}\t0.5  -1.25\r\r-7 2 3\r"),
    ],
)
def test_text_as_people_save_it(tmp_path, name, text):
    assert imported(tmp_path, name, text=text) == EXPECTED


@pytest.mark.parametrize(
    "columns",
    [
        {"id": [BIG, -7], "embedding": ROWS.tolist()},
        {"vector": pa.array(ROWS.tolist(), pa.large_list(pa.float32())), "item_id": [BIG, -7]},
        {"ID": [str(BIG), "-7"], "label": ["a", "b"], "v": ROWS.tolist()},
        {"id": pa.array([BIG, 2**64 - 7], pa.uint64()), "x": ROWS[:, 0], "y": ROWS[:, 1]},
    ],
)
def test_parquet_from_pyarrow(tmp_path, columns):
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert imported(tmp_path, "a.parquet") == EXPECTED


@pytest.mark.parametrize("rows", [ROWS, ROWS.astype(">f8"), np.asfortranarray(ROWS, np.float16)])
def test_numpy_files(tmp_path, rows):
    np.savez_compressed(tmp_path / "a.npz", ids=[BIG, -7], rows=rows)
    assert imported(tmp_path, "a.npz") == EXPECTED
    np.save(tmp_path / "a.npy", rows)
    assert imported(tmp_path, "a.npy", "--replace") == dict(enumerate(ROWS.tolist()))
    assert contents_at(tmp_path / "s")[3]["t"][0].dtype == rows.dtype.name


def test_one_tensor_of_a_model(tmp_path):
    tensors = {"tokens.weight": ROWS.astype(ml_dtypes.bfloat16), "head.weight": np.eye(3)}
    safetensors.numpy.save_file(tensors, tmp_path / "m.safetensors")
    assert (
        "choose one with --array"
        in run("import", tmp_path / "s", "t", tmp_path / "m.safetensors").err
    )
    found = imported(tmp_path, "m.safetensors", "--array", "tokens.weight")
    assert found == dict(enumerate(ROWS.tolist()))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.bin", {"binary": True}),
        ("a.bin.gz", {"binary": True}),
        ("a.txt", {"write_header": False}),
    ],
)
def test_gensim_words_become_their_public_hash(tmp_path, name, options):
    words = ["the", "naïve", "7", "word", "no\xa0break"]
    vectors = KeyedVectors(5)
    vectors.add_vectors(words, gradients(words, 5))
    vectors.save_word2vec_format(tmp_path / name, **options)
    expected = dict(zip(hash_text(words, "title").tolist(), vectors.vectors.tolist(), strict=True))
    assert imported(tmp_path, name, "--salt", "title") == expected


def test_binary_vectors_with_line_breaks(tmp_path):
    data = b"2 2\n" + b"".join(
        w + b" " + row.tobytes() + b"\n" for w, row in zip([b"a", b"b"], ROWS, strict=True)
    )
    (tmp_path / "a.bin").write_bytes(data)
    assert imported(tmp_path, "a.bin")[int(hash_text(["b"])[0])] == [2, 3]


def test_a_word_is_hashed_as_it_is_spelled(tmp_path):
    (tmp_path / "a.txt").write_text("caf\u00e9 1\ncafe\u0301 2\n", encoding="utf-8")
    assert (
        "line 2: 'cafe\\u0301' is not in"
        in run("import", tmp_path / "s", "t", tmp_path / "a.txt").err
    )
    assert weights_at(tmp_path / "s", "t")[int(hash_text(["cafe\u0301"])[0])] == [2]


def test_glove_words_with_spaces(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a 1 2\n. . . 3 4\nb 5 6\n"))
    assert imported(tmp_path, "a.txt.gz")[int(hash_text([". . ."])[0])] == [3, 4]


def test_numbers_are_words_when_asked_or_when_the_table_has_words(tmp_path):
    imported(tmp_path, "a.txt", "--keys", "words", text="12 1 2\n")
    assert set(imported(tmp_path, "b.txt", text="13 1 2\n")) == set(
        hash_text(["12", "13"]).tolist()
    )
    export_table(tmp_path / "s", "t", tmp_path / "out.npz")
    assert sorted(np.load(tmp_path / "out.npz")["words"]) == ["12", "13"]


GOOD = "".join(f"{i},1,2,3\n" for i in range(1000, 1200))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", GOOD + "5,1,x,3\n", "line 201: column 3 holds 'x'"),
        ("a.csv", GOOD + "5,1,2\n", "line 201: 3 fields"),
        ("a.csv", GOOD + "5,1,nan,3\n", "line 201"),
        ("a.csv", GOOD + "5,1,1e39,3\n", "line 201"),
        ("a.csv", GOOD + "5x,1,2,3\n", "line 201: column 1 holds '5x'"),
        (
            "a.csv",
            "id,a,b,c\n\n" + GOOD + "1007,1,2,3\n",
            "line 203: the id 1007 is a duplicate of line 10",
        ),
        ("a.csv", "id,a,b\n1,2,3\n", "rows of 2 numbers, but 'users' has 3"),
        ("a.csv", "id,a,b,c\n1.23457E+18,1,2,3\n", "spreadsheet has rounded"),
        ("a.csv", GOOD + "1234567890123450000,1,2,3\n", "line 201: column 1 holds '12345678901234"),
        ("a.csv", "id,count,e0,e1\n1,2,3,4\n", "the column count besides e0 to e1"),
        ("a.csv", "", "is empty"),
        ("a.vec", "2 3\na 1 2 3\nb 1 2 3 4\n", "line 3: 4 numbers where 3"),
        ("a.vec", "3 3\na 1 2 3\nb 1 2 3\n", "has 2 vectors, but its first line says 3"),
        ("a.txt", "a 1 2 3\n\nb 1 2 3\na 1 2 3\n", "line 4: the word 'a' is a duplicate of line 1"),
        ("a.txt", b"a 1 2 3\ncaf\xe9 1 2 3\n", "line 2: the text is not UTF-8"),
        ("a.bin", b"2 3\na " + bytes(12) + b"b " + bytes(5), "vector 2: the file is cut short"),
        ("a.bin", b"\x80\x02pickle", "not word2vec binary"),
        ("a.txt.gz", b"a 1 2 3\n", "cannot be read"),
        ("a.npy", b"text", "not a NumPy file"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_file_is_named_and_changes_nothing(tmp_path, name, data, message):
    store = trained_store(tmp_path / "s")
    before = contents_at(store)
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    refused = run("import", store, "users", tmp_path / name)
    assert refused.code == 2
    assert name in refused.err
    assert message in refused.err
    assert contents_at(store) == before
    assert run("inspect", store, "--json").json["version"] == 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": [1.0, 2.0], "rows": ROWS}, "ids must be integers"),
        ({"ids": [1, 2, 3], "rows": ROWS}, "has 3 ids but 2 rows"),
        ({"ids": [4, 4], "rows": ROWS}, "row 2: the id 4 is a duplicate of row 1"),
        ({"ids": [4, 5], "rows": [[1, 2], [np.inf, 0]]}, "row 2: "),
        ({"items": [4, 5], "rows": ROWS}, "rename items"),
        ({"words": np.array(["a", "b"], object), "rows": ROWS}, "never loaded"),
    ],
)
def test_bad_arrays_leave_no_store(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    refused = run("import", tmp_path / "s", "t", tmp_path / "a.npz")
    assert (refused.code, list(tmp_path.iterdir())) == (2, [tmp_path / "a.npz"])
    assert message in refused.err


def test_ragged_parquet_is_refused_by_row(tmp_path):
    table = pa.table({"id": [1, 2, 3], "row": [[1.0, 2.0], [1.0], [1.0, 2.0, 3.0]]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="row 2: 1 numbers where 2"):
        import_table(tmp_path / "s", "t", tmp_path / "a.parquet")


@pytest.mark.parametrize("suffix", ["npz", "parquet", "safetensors"])
@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_a_damaged_export_is_refused_by_name(tmp_path, suffix, damage):
    path = tmp_path / f"items.{suffix}"
    export_table(trained_store(tmp_path / "old"), "items", path, state=True)
    data = path.read_bytes()
    half = len(data) // 2
    path.write_bytes(data[:half] + (b"" if damage == "cut" else bytes(4096) + data[half + 4096 :]))
    with pytest.raises(ValueError, match=path.name):
        import_table(tmp_path / "new", "items", path)


def test_long_ids_that_end_in_zeros_can_be_insisted_on(tmp_path):
    assert list(imported(tmp_path, "a.csv", "--exact-ids", text=f"{10**18},1,2\n")) == [10**18]


def test_an_id_outside_the_vocabulary_is_reported_by_line(tmp_path):
    with Store(tmp_path / "s") as store:
        store.table("t", 3, vocabulary_size=1150)
    (tmp_path / "a.csv").write_text(GOOD)
    assert "line 151: " in run("import", tmp_path / "s", "t", tmp_path / "a.csv").err


def test_a_failed_import_leaves_an_open_store_as_it_was(tmp_path):
    (tmp_path / "a.csv").write_text(GOOD + "1000,1,2,3\n")
    with Store(tmp_path / "s") as store:
        store.table("t", 3).assign([1000], [[7, 8, 9]])
        for name in "t", "other":
            with pytest.raises(ValueError, match="duplicate"):
                import_table(store, name, tmp_path / "a.csv", replace=True)
    assert list(contents_at(tmp_path / "s")[3]) == ["t"]
    assert weights_at(tmp_path / "s", "t") == {1000: [7, 8, 9]}


def test_weights_alone_start_the_slots_afresh(tmp_path):
    with Store(tmp_path / "s") as store:
        table = store.table("t", 2, optimizer=Adagrad(initial_accumulator_value=0.25))
        table.push([1, 2], np.ones((2, 2)))
        store.checkpoint(attachments={"dense": b"kept"})
    imported(tmp_path, "a.csv", text="2,5,6\n3,7,8\n")
    with Store(tmp_path / "s", readonly=True) as store:
        records = store.table("t").pull_records([1, 2, 3]).records
        assert store.attachments["dense"] == b"kept"
    assert records["accumulator"][:, 0].tolist() == [1.25, 0.25, 0.25]
    assert records["weights"][1:].tolist() == [[5, 6], [7, 8]]


def test_training_goes_on_from_imported_state_with_the_same_bits(tmp_path):
    export_table(trained_store(tmp_path / "old"), "users", tmp_path / "u.npz", state=True)
    import_table(tmp_path / "new", "users", tmp_path / "u.npz")
    for name in "old", "new":
        with Store(tmp_path / name) as store:
            store.table("users").push(IDS[:40], gradients(IDS[:40], 3, 9))
    assert weights_at(tmp_path / "new", "users") == weights_at(tmp_path / "old", "users")


def test_the_state_of_another_optimizer_is_refused(tmp_path):
    export_table(trained_store(tmp_path / "old"), "items", tmp_path / "i.npz", state=True)
    with Store(tmp_path / "s") as store:
        store.table("t", 8, optimizer=SGD(momentum=0.9))
    assert "--no-state" in run("import", tmp_path / "s", "t", tmp_path / "i.npz").err
    assert imported(tmp_path, "i.npz", "--no-state") == weights_at(tmp_path / "old", "items")


def test_allow_list(tmp_path):
    (tmp_path / "a.csv").write_text(GOOD)
    np.save(tmp_path / "allow.npy", [1199, 3, 1001])
    arguments = tmp_path / "s", "t", tmp_path / "a.csv", "--allow", tmp_path / "allow.npy"
    result = run("import", *arguments, "--json").json
    assert (result["rows"], result["skipped"]) == (2, 198)
    assert set(weights_at(tmp_path / "s", "t")) == {1001, 1199}


def test_a_live_writer_keeps_imports_out(tmp_path):
    (tmp_path / "a.csv").write_text(GOOD)
    with Store(tmp_path / "s"):
        assert run("import", tmp_path / "s", "t", tmp_path / "a.csv").code == 3
