import shutil

import numpy as np
import pytest
from support.pieces import EDGE_IDS, new_store, train, weights

from embervault.storage import SGD, Lifecycle, Score, Store
from embervault.storage.pieces import Filters, Publisher, list_pieces, publish, restore, sending


@pytest.fixture
def store(tmp_path):
    with new_store(tmp_path / "store") as store:
        yield store


@pytest.fixture
def url(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def replayed(tmp_path, url):
    def replayed(read=weights):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        restore(url, tmp_path / "out")
        with Store(tmp_path / "out", readonly=True) as copy:
            return read(copy)

    return replayed


def click(store, clicks):
    """Adds `clicks[id]` to each id's score."""
    lifecycle = Lifecycle(max_days_unseen=None, score=Score(decay=0.5, threshold=0.1))
    table = store.table("items", 2, optimizer=SGD(1.0), lifecycle=lifecycle)
    counts = list(clicks.values())
    table.push(list(clicks), np.ones((len(clicks), 2)), shows=counts, clicks=counts)
    store.checkpoint().wait()


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_base_plus_deltas_equals_the_checkpoint(store, url, replayed, dtype):
    random = np.random.default_rng(0)
    store.dense("bias", (3, 2)).assign(np.arange(6).reshape(3, 2))
    train(store, EDGE_IDS, dim=3, dtype=dtype, lifecycle=Lifecycle())
    for number in range(1, 6):
        store.table("items").delete([EDGE_IDS[number], *random.integers(100, size=20)])
        train(store, random.integers(100, size=40), dim=3)
        piece = publish(store, url)
        assert (piece.number, piece.model, piece.kind == "base") == (number, store.id, number == 1)
        assert replayed() == weights(store)
    assert publish(store, url) is None
    assert replayed(lambda copy: copy.table("items").spec.record_dtype.names) == ("weights",)
    pieces = list_pieces(url)
    assert [piece.parent for piece in pieces] == [None] + [piece.id for piece in pieces[:-1]]


def test_a_row_deleted_between_two_deltas_is_gone(store, url, replayed):
    train(store, [1, 2])
    publish(store, url)
    train(store, [3])
    publish(store, url)
    store.table("items").delete([1, 3])
    train(store, [2])
    assert publish(store, url).deleted == 2
    assert list(replayed()["items"]) == [2]


def test_pieces_may_be_empty(store, url, replayed):
    store.table("items", 2)
    for kind in "base", "delta":
        store.checkpoint().wait()
        assert publish(store, url).kind == kind
        assert replayed() == {"items": {}}


def test_lost_history_gives_a_new_base(store, url, replayed):
    train(store, [1, 2])
    publish(store, url)
    store.table("items").delete([1])
    for _ in range(4):
        train(store, [2])
    assert publish(store, url).kind == "base"
    assert list(replayed()["items"]) == [2]


def test_the_publisher_only_reads(store, url, tmp_path):
    click(store, {1: 2})
    store.close()
    before = {path: path.read_bytes() for path in (tmp_path / "store").iterdir()}
    publish(tmp_path / "store", url, Filters(min_score=1))
    assert {path: path.read_bytes() for path in (tmp_path / "store").iterdir()} == before


def test_an_older_version_can_be_published_again(store, url, replayed):
    train(store, [1, 2])
    first = weights(store)
    train(store, [2, 3])
    publish(store, url)
    assert publish(store, url, version=1).kind == "delta"
    assert replayed() == first


def test_long_chains_end_and_old_ones_go(store, url, monkeypatch):
    monkeypatch.setattr(sending, "DELTAS_MAX", 2)
    for number in range(8):
        train(store, [number])
        publish(store, url)
    kinds = [(piece.number, piece.kind) for piece in list_pieces(url)]
    assert kinds == [(4, "base"), (5, "delta"), (6, "delta"), (7, "base"), (8, "delta")]


def test_rows_come_and_go_with_their_score(store, url, replayed):
    filters = Filters(min_score=1.5)
    train(store, [9], name="no life cycle")
    click(store, {1: 1, 2: 2, 3: 4})
    publish(store, url, filters)
    assert {name: sorted(rows) for name, rows in replayed().items()} == {
        "items": [2, 3],
        "no life cycle": [9],
    }
    click(store, {1: 3})
    store.table("items").shrink()
    store.checkpoint().wait()
    assert publish(store, url, filters).kind == "delta"
    assert replayed()["items"] == {id: weights(store)["items"][id] for id in (1, 3)}


@pytest.mark.parametrize("one_process", [False, True])
def test_small_gains_add_up_until_a_row_is_sent(store, url, replayed, one_process):
    filters = Filters(min_gain=0.25)
    with Publisher(url, filters) as publisher:
        send = publisher.publish if one_process else lambda store: publish(store, url, filters)
        click(store, {1: 2, 2: 2})
        send(store)
        sent = []
        for _ in range(4):
            before = replayed()["items"][1]
            click(store, {1: 0.125, 2: 1})
            sent.append(send(store).rows)
            assert replayed()["items"][1] == (
                weights(store)["items"][1] if sent[-1] == 2 else before
            )
    assert sent == [1, 2, 1, 2]


def test_decay_neither_resends_idle_rows_nor_hides_gains(store, url, replayed):
    click(store, {1: 100, 2: 100})
    publish(store, url, Filters(min_gain=0.25))
    store.table("items").shrink()
    click(store, {1: 10})
    assert publish(store, url, Filters(min_gain=0.25)).rows == 1
    assert replayed() == weights(store)


def test_rows_age_out_without_changing(store, url, replayed):
    filters = Filters(max_days_unseen=16)
    click(store, {1: 1, 2: 1})
    publish(store, url, filters)
    for day, touched, expected in (16, 2, [1, 2]), (17, 3, [2, 3]), (33, 1, [1, 3]):
        store.set_day(day)
        click(store, {touched: 1})
        assert publish(store, url, filters).kind == "delta"
        assert sorted(replayed()["items"]) == expected


def test_the_hottest_fraction_follows_the_scores(store, url, replayed):
    random, scores = np.random.default_rng(1), dict.fromkeys(range(-50, 50), 1)
    click(store, scores)
    for _ in range(5):
        publish(store, url, Filters(hottest=0.1))
        hottest = sorted(scores, key=lambda id: (-scores[id], id))[: round(len(scores) / 10)]
        assert replayed()["items"] == {id: weights(store)["items"][id] for id in hottest}
        store.table("items").delete(hottest[:2])
        gains = {int(id): int(random.integers(1, 3)) for id in random.integers(-50, 50, 7)}
        scores = {id: score for id, score in scores.items() if id not in hottest[:2]}
        scores |= {id: scores.get(id, 0) + gain for id, gain in gains.items()}
        click(store, gains)
    assert [piece.kind for piece in list_pieces(url)] == ["base"] + ["delta"] * 4


def test_allow_lists_and_chosen_tables(store, url, replayed):
    for name in "abc":
        train(store, [1, 2, 2**53 + 1, 2**53], name=name)
    filters = Filters(allow={"a": [2**53 + 1, 2, 77]}, tables=["a", "b"])
    publish(store, url, filters)
    store.table("a").delete([1, 2])
    train(store, [77, 78], name="a")
    piece = publish(store, url, filters)
    assert (piece.kind, piece.rows, piece.deleted) == ("delta", 1, 1)
    assert {name: len(rows) for name, rows in replayed().items()} == {"a": 2, "b": 4}
    assert sorted(replayed()["a"]) == [77, 2**53 + 1]
    other_list = Filters(allow={"a": [78]}, tables=["a", "b"])
    assert publish(store, url, other_list).reason == "the filters changed"
    assert list(replayed()["a"]) == [78]


def test_float16_rounds_rows_and_refuses_what_does_not_fit(store, url, replayed):
    train(store, range(100), dim=5)
    publish(store, url, Filters(float16=True))
    rounded = store.table("items").pull(range(100)).astype(np.float16)
    assert np.array_equal(replayed(lambda copy: copy.table("items").pull(range(100))), rounded)
    store.table("items").assign([7], np.full((1, 5), 1e5))
    store.checkpoint().wait()
    with pytest.raises(ValueError, match="row 7 of table 'items' is too large for float16"):
        publish(store, url, Filters(float16=True))
    assert len(list(url.iterdir())) == 2


def test_a_damaged_baseline_gives_a_new_base(store, url):
    click(store, {1: 2})
    publish(store, url, Filters(min_score=1))
    for path in next(url.glob("*/baseline-0")).iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    click(store, {2: 2})
    assert "damaged" in publish(store, url, Filters(min_score=1)).reason


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"min_score": 1}, "need a table with a life cycle"),
        ({"tables": ["itmes"]}, "no table 'itmes'"),
        ({"allow": {"itmes": [1]}}, "no table 'itmes'"),
        ({"allow": [1.5]}, "float"),
        ({"hottest": 10}, "fraction"),
        ({"min_gain": float("nan")}, "finite"),
    ],
)
def test_bad_filters_are_refused(store, url, filters, message):
    train(store, [1])
    with pytest.raises((ValueError, TypeError), match=message):
        publish(store, url, Filters(**filters))
    assert not url.exists()
