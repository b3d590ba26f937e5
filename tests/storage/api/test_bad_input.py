import numpy as np
import pytest
from support.model import contents

from embervault.storage import (
    SGD,
    Adagrad,
    Adam,
    Constant,
    Ftrl,
    GlorotUniform,
    Lifecycle,
    RMSprop,
    StorageError,
)

ROW = np.ones((1, 2))
IDS = list(range(1, 9))


def one_bad(value):
    grads = np.ones((8, 2))
    grads[6, 1] = value
    return grads


REFUSED = {
    "float ids": (TypeError, "integers", lambda t: t.pull(np.array([1.0]))),
    "float ids in a list": (TypeError, "integers", lambda t: t.push([1.5], ROW)),
    "bool ids": (TypeError, "integers", lambda t: t.delete([True])),
    "text ids": (TypeError, "hash_text", lambda t: t.pull(["a"])),
    "an id past 64 bits": (ValueError, "id", lambda t: t.pull([2**64])),
    "wrong width": (ValueError, "grads has shape", lambda t: t.push([1], np.ones((1, 3)))),
    "wrong count": (ValueError, "rows has shape", lambda t: t.assign([1, 2], ROW)),
    "complex grads": (TypeError, "grads", lambda t: t.push([1], ROW * 1j)),
    "NaN gradient": (ValueError, "id 7 ", lambda t: t.push(IDS, one_bad(np.nan))),
    "infinite gradient": (ValueError, "id 7 ", lambda t: t.push(IDS, one_bad(-np.inf))),
    "gradient past float32": (ValueError, "id 7 ", lambda t: t.push(IDS, one_bad(1e39))),
    "sum past float32": (ValueError, "id 3 ", lambda t: t.push([3, 3], [[3e38, 0]] * 2)),
    "square past float32": (ValueError, "id 7 ", lambda t: t.push(IDS, one_bad(1e25))),
    "NaN row": (ValueError, "id 7 ", lambda t: t.assign(IDS, one_bad(np.nan))),
    "negative rate": (ValueError, "learning_rate", lambda t: t.push([1], ROW, -1)),
    "NaN rate": (ValueError, "learning_rate", lambda t: t.push([1], ROW, np.nan)),
    "outside the vocabulary": (ValueError, "id 100 ", lambda t: t.push([1, 100], [[1, 1]] * 2)),
    "negative in a vocabulary": (ValueError, "id -1 ", lambda t: t.pull([-1])),
    "shows on a plain table": (ValueError, "lifecycle", lambda t: t.push([1], ROW, shows=[1])),
    "shrinking a plain table": (ValueError, "lifecycle", lambda t: t.shrink()),
    "falling offsets": (ValueError, "offsets", lambda t: t.pull_pooled([1, 2], [0, 2, 1, 2])),
    "short offsets": (ValueError, "offsets", lambda t: t.push_pooled([1, 2], [0, 1], ROW)),
    "late offsets": (ValueError, "offsets", lambda t: t.pull_pooled([1, 2], [1, 2])),
    "no offsets": (ValueError, "offsets", lambda t: t.pull_pooled([1], [])),
    "unknown combiner": (ValueError, "combiner", lambda t: t.pull_pooled([1], [0, 1], "max")),
    "NaN weight": (ValueError, "weights", lambda t: t.pull_pooled([1], [0, 1], weights=[np.nan])),
    "wrong out": (TypeError, "out", lambda t: t.pull([1], out=np.empty((1, 2)))),
    "small out": (ValueError, "out", lambda t: t.pull([1, 2], out=np.empty((1, 2), "f4"))),
    "not an optimizer": (TypeError, "optimizer", lambda t: t.set_optimizer("adam")),
    "wrong records": (TypeError, "record", lambda t: t.assign_records([1], ROW)),
}


def test_bad_calls_name_the_cause_and_change_nothing(store):
    table = store.table("t", 2, optimizer=Adagrad(), vocabulary_size=100)
    table.push([1, 3, 7], np.ones((3, 2)))
    before = contents(table)
    for case, (error, message, call) in REFUSED.items():
        with pytest.raises(error, match=message):
            call(table)
        assert (contents(table), table.pushes) == (before, 1), case


def test_a_large_stored_value_cannot_overflow_later(store):
    table = store.table("t", 1, optimizer=SGD(1.0, weight_decay=100))
    table.assign([1, 2], [[1], [3e38]])
    with pytest.raises(ValueError, match="id 2 "):
        table.push([1, 2], [[1], [1]])
    assert table.pull([1]).tolist() == [[1]]


def test_a_negative_accumulator_is_refused(store):
    table = store.table("t", 1, optimizer=Adagrad())
    records = np.zeros(1, table.spec.record_dtype)
    records["accumulator"] = -1
    with pytest.raises(ValueError, match="negative accumulator"):
        table.assign_records([5], records)


def test_a_table_without_an_optimizer_can_be_read_but_not_pushed(store):
    table = store.table("t", 2)
    assert table.pull([1]).shape == (1, 2)
    with pytest.raises(ValueError, match="no optimizer"):
        table.push([1], ROW)


def test_opening_a_table_checks_its_arguments(store):
    store.table("t", 2)
    for message, arguments in {
        "dim=2": {"name": "t", "dim": 3},
        "dtype='float32'": {"name": "t", "dtype": np.float64},
        "no table 'u'": {"name": "u"},
        "dim must be from 1 to 4096": {"name": "u", "dim": 4097},
        "dtype must be": {"name": "u", "dim": 1, "dtype": "int8"},
        "name": {"name": "", "dim": 1},
        "vocabulary_size": {"name": "u", "dim": 1, "initializer": GlorotUniform()},
        "too large": {"name": "u", "dim": 1, "dtype": "float16", "initializer": Constant(1e5)},
        "id 1 ": {"name": "u", "initializer": np.array([[0], [np.inf]])},
    }.items():
        with pytest.raises(ValueError, match=message):
            store.table(**arguments)
    assert list(store.tables) == ["t"]


def test_a_closed_store_refuses_every_call(store):
    table = store.table("t", 2, optimizer=SGD())
    store.close()
    store.close()
    calls = [table.__len__, store.end_step, store.checkpoint, lambda: store.table("u", 1)]
    for call in [*calls, lambda: table.pull([1]), lambda: table.push([1], ROW)]:
        with pytest.raises(StorageError, match="closed"):
            call()


@pytest.mark.parametrize(
    ("kind", "argument", "value"),
    [
        (SGD, "learning_rate", -0.1),
        (SGD, "momentum", 1.5),
        (Adam, "beta_1", 1.0),
        (Adam, "beta_2", -0.1),
        (Adam, "epsilon", float("nan")),
        (Adam, "weight_decay", -1),
        (RMSprop, "rho", 1),
        (Adagrad, "initial_accumulator_value", -1),
        (Ftrl, "learning_rate_power", 0.5),
        (Lifecycle, "min_count", 0),
        (Lifecycle, "max_rows", -1),
    ],
)
def test_a_bad_setting_is_named(kind, argument, value):
    with pytest.raises(ValueError, match=argument):
        kind(**{argument: value})
