"""`inspect`, `get`, `diff` and `report`."""

import subprocess
import sys
import threading
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.command import run
from support.sample_stores import EDGE_IDS, IDS, fingerprint, trained_store, weights_at

from embervault.storage import SGD, Adagrad, Store
from embervault.tools import diff_versions, export_table, get_rows, import_table, write_report

NASTY = '<script>alert("x")</script>\x1b[31m[bold]'


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return trained_store(tmp_path_factory.mktemp("looking") / "run")


def test_inspect(store):
    found = run("inspect", store, "--json").json
    assert (found["version"], found["step"], found["attachments"]) == (2, 2, {"dense": 7})
    assert [(v["version"], v["name"], v["rows"]["items"]) for v in found["versions"]] == [
        (1, "start", 200),
        (2, None, 296),
    ]
    items, users = found["tables"]["items"], found["tables"]["users"]
    assert (items["dim"], items["optimizer"]["kind"], items["live_bytes"]) == (
        8,
        "Adagrad",
        296 * 72,
    )
    assert (users["rows"], users["candidates"], users["pushes"]) == (40, 20, 3)
    assert found["live_bytes"] + found["dead_bytes"] == found["disk_bytes"]
    assert run("inspect", store, "--version", "start", "--json").json["step"] == 1
    assert "Adagrad(learning_rate=0.1)" in run("inspect", store).out


def test_inspect_of_what_is_no_store(tmp_path):
    assert run("inspect", tmp_path / "missing").code == run("inspect", tmp_path).code == 2
    assert not list(tmp_path.iterdir())
    with Store(tmp_path / "new"):
        assert "no checkpoint yet" in run("inspect", tmp_path / "new").out


def test_get_keeps_ids_exact(store):
    rows = run("get", store, "items", *EDGE_IDS, 2**64 - 2, "--json").json["rows"]
    expected = weights_at(store, "items")
    assert [row["id"] for row in rows] == [*EDGE_IDS.tolist(), -2]
    assert all(row["weights"] == expected[row["id"]] for row in rows)
    assert "id 9007199254740993 at version 2" in run("get", store, "items", 2**53 + 1).out
    for bad in "1e3", "1.0", str(2**64), "--histroy":
        assert run("get", store, "items", bad).code == 2


def test_get_shows_slots_counters_and_unseen_rows(store):
    seen, unseen = get_rows(store, "users", [IDS[35], 5])
    assert list(seen.slots) == ["momentum", "velocity"]
    assert seen.counters == {"last_step": 1, "last_day": 4, "count": 3, "show": 3, "click": 1}
    assert (seen.stored, unseen.stored, unseen.slots) == (True, False, {})
    with Store(store, readonly=True) as reader:
        np.testing.assert_array_equal(unseen.weights, reader.table("users").pull([5])[0])


def test_get_history(store):
    rows = run("get", store, "items", IDS[105], IDS[160], "--history", "--json").json["rows"]
    assert [(r["version"], r["stored"]) for r in rows] == [
        (1, True),
        (2, False),
        (1, True),
        (2, True),
    ]
    assert [r["weights"] for r in rows[2:]] == [
        weights_at(store, "items", v)[IDS[160]] for v in (1, 2)
    ]


def test_diff(store):
    found = run("diff", store, "start", 2, "--ids", "--top", 3, "--json").json["tables"]["items"]
    assert (found["added"], found["changed"], found["deleted"]) == (106, 50, 10)
    assert found["ids"]["deleted"] == IDS[100:110].tolist()
    old, new = weights_at(store, "items", 1), weights_at(store, "items", 2)
    moved = {key: np.linalg.norm(np.subtract(new[key], old[key])) for key in IDS[150:200].tolist()}
    assert [mover["id"] for mover in found["movers"]] == sorted(moved, key=moved.get)[:-4:-1]
    assert found["mean_distance"] == pytest.approx(np.mean(list(moved.values())))
    assert run("diff", store, 2, 1).out.splitlines()[3].split()[:4] == ["items", "10", "50", "106"]
    assert run("diff", store, 1, "nope").code == 2


STEP = st.tuples(
    st.sampled_from(["assign", "delete", "clear", "revert", "compact"]),
    st.lists(st.integers(-3, 6), max_size=6),
    st.integers(0, 2),
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(STEP, min_size=2, max_size=6))
def test_diff_agrees_with_whole_copies(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("diff")
    with Store(path, keep=20) as store:
        table = store.table("t", 1)
        store.checkpoint().wait()
        for action, ids, value in steps:
            ids = np.array(ids, np.int64)
            {
                "assign": lambda i=ids, v=value: table.assign(i, np.full((len(i), 1), v)),
                "delete": lambda i=ids: table.delete(i),
                "clear": table.clear,
                "revert": lambda v=value: store.revert(max(1, store.version - v)),
                "compact": store.compact,
            }[action]()
            store.checkpoint().wait()
        last = store.version
    for first, second in (2, last), (last, last - 1), (2, 3):
        old, new = weights_at(path, "t", first), weights_at(path, "t", second)
        found = diff_versions(path, first, second).tables["t"]
        assert found.added.tolist() == sorted(new.keys() - old.keys())
        assert found.deleted.tolist() == sorted(old.keys() - new.keys())
        assert found.changed.tolist() == sorted(k for k in old if k in new and old[k] != new[k])
        assert not len(found.state_only)


def test_diff_across_new_dropped_and_changed_tables(tmp_path):
    with Store(tmp_path) as store:
        for name in "gone", "remade", "retuned":
            store.table(name, 2, optimizer=SGD()).assign([1, 2], np.ones((2, 2)))
        store.checkpoint().wait()
        store.drop("gone")
        store.drop("remade")
        store.table("remade", 3).assign([2, 3], np.ones((2, 3)))
        store.table("retuned").set_optimizer(Adagrad())
    found = diff_versions(tmp_path, 1, 2).tables
    counts = {
        n: [len(d.added), len(d.changed), len(d.deleted), len(d.state_only)]
        for n, d in found.items()
    }
    assert counts == {"gone": [0, 0, 2, 0], "remade": [1, 1, 1, 0], "retuned": [0, 0, 0, 2]}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.attributes = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def test_report_holds_the_figures(store, tmp_path):
    assert run("report", store, tmp_path / "r.html").code == 0
    page = Page(tmp_path / "r.html")
    assert {"Growth", "Disk use", "Rows by norm", "Hot rows", "Drift"} <= set(page.texts)
    assert "version 2, step 2: 336 rows" in page.texts
    assert "106 added, 50 changed, 10 deleted" in page.texts
    lengths = {key: np.linalg.norm(row) for key, row in weights_at(store, "items").items()}
    assert f"{max(lengths.values()):.4g}" == page.texts[page.texts.index("Norm") + 2]
    bins = [
        text.split()[3] for text in page.texts if " to " in text and text.endswith(("row", "rows"))
    ]
    assert sum(map(int, bins)) == 336
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    assert run("report", store, tmp_path / "r.html").code == 2


def test_names_and_words_stay_text(tmp_path):
    (tmp_path / "w.txt").write_text("<img/src=x> 1 2\n\x1b[2J 3 4\n")
    import_table(tmp_path / "s", NASTY, tmp_path / "w.txt")
    with Store(tmp_path / "s") as store:
        store.table("empty", 2)
        store.checkpoint(NASTY, {NASTY: b""})
    write_report(tmp_path / "s", tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert not page.tags & {"script", "img"}
    assert "<img/src=x>" in page.texts
    for command in ["inspect"], ["diff", 1, 2], ["get", NASTY, "--words", "\x1b[2J"]:
        shown = run(command[0], tmp_path / "s", *command[1:]).out
        assert "\\x1b[" in shown
        assert "\x1b" not in shown


def test_looking_changes_no_file(store, tmp_path):
    before = fingerprint(store)
    for command in (
        ["inspect"],
        ["verify"],
        ["get", "items", 1, "--history"],
        ["diff", 1, 2],
        ["report", tmp_path / "r.html"],
        ["export", "items", tmp_path / "i.npz"],
        ["reshard", tmp_path / "two", "--shards", 2],
    ):
        assert run(command[0], store, *command[1:]).code == 0
    assert fingerprint(store) == before


def test_beside_a_live_writer_each_answer_is_one_version(tmp_path):
    ids, stop = np.arange(3000), threading.Event()
    with Store(tmp_path / "s", keep=2) as store:
        table = store.table("t", 4)

        def step():
            table.assign(ids, np.full((len(ids), 4), store.version + 1))
            store.checkpoint().wait()
            store.compact()

        def keep_writing():
            while not stop.wait(0.002):
                step()

        step()
        (writer := threading.Thread(target=keep_writing)).start()
        try:
            for _ in range(8):
                export_table(tmp_path / "s", "t", tmp_path / "t.npz", force=True)
                rows = np.load(tmp_path / "t.npz")["rows"]
                assert (len(rows), len(np.unique(rows))) == (3000, 1)
                history = get_rows(tmp_path / "s", "t", [7], history=True)
                assert all(row.weights[0] == row.version for row in history)
                write_report(tmp_path / "s", tmp_path / "r.html", force=True)
                assert (
                    run("inspect", tmp_path / "s").code == run("verify", tmp_path / "s").code == 0
                )
        finally:
            stop.set()
            writer.join()


def test_offline_commands_load_no_heavy_library(store, tmp_path):
    script = (
        "import sys; from embervault import tools; _, store, out = sys.argv; "
        "tools.reshard_store(store, out, 2); tools.inspect_store(out); tools.verify_store(out); "
        "tools.export_table(out, 'items', out + '.npz'); tools.write_report(out, out + '.html'); "
        "tools.import_table(out, 'copy', out + '.npz'); "
        "print({'tensorflow', 'grpc', 'pyarrow'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, store, tmp_path / "out"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "set()\n"
