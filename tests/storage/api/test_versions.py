import numpy as np
import pytest
from support.model import contents

from embervault.storage import SGD, Adam, Lifecycle, StorageError


def step(store, ids):
    store.table("t", 2, optimizer=Adam()).push(ids, np.ones((len(ids), 2)))
    store.end_step()


def test_the_newest_three_and_the_named_are_kept(store):
    made = []
    for i in range(6):
        step(store, [i])
        made.append(store.checkpoint("first" if i == 0 else None))
    made[-1].wait()
    assert all(checkpoint.done() for checkpoint in made)
    kept = [(v.version, v.step, v.name) for v in store.versions()]
    assert kept == [
        (made[0].version, 1, "first"),
        *((made[i].version, i + 1, None) for i in (3, 4, 5)),
    ]
    store.name_version(made[3].version, "fourth")
    store.release("first")
    assert [v.name for v in store.versions()] == ["fourth", None, None]
    with pytest.raises(ValueError, match="fourth"):
        store.checkpoint("fourth")
    with pytest.raises(ValueError, match="first"):
        store.revert("first")


def test_revert_undoes_a_whole_pass_as_a_new_version(store):
    step(store, [1, 2, 3])
    counted = store.table("counted", 1, optimizer=SGD(), lifecycle=Lifecycle(min_count=2))
    counted.push([5], [[1]])
    store.end_step()
    good = store.checkpoint("good", {"dense": b"old"})
    table, before = store.table("t"), contents(store.table("t"))

    step(store, [2, 4])
    table.delete([1])
    table.set_optimizer(SGD())
    counted.push([5], [[1]])
    store.end_step()
    store.table("later", 1)
    bad = store.checkpoint(attachments={"dense": b"new", "more": b"x"})
    store.revert("good")

    assert (contents(table), table.pushes, table.spec.optimizer) == (before, 1, Adam())
    assert (len(counted), counted.stats().candidates) == (0, 1)
    assert (store.step, sorted(store.tables)) == (2, ["counted", "t"])
    assert dict(store.attachments) == {"dense": b"old"}
    assert [v.version for v in store.versions()] == [good.version, bad.version, bad.version + 1]
    store.compact()
    store.revert(bad.version)
    assert sorted(contents(table)) == [2, 3, 4]


def test_attachments_carry_forward_until_replaced_or_removed(store):
    store.checkpoint(attachments={"a": b"1", "b": b"2", "c": b""})
    store.checkpoint(attachments={"a": b"3" * 10_000, "b": None}).wait()
    assert dict(store.attachments) == {"a": b"3" * 10_000, "c": b""}
    with pytest.raises(TypeError, match="bytes"):
        store.checkpoint(attachments={"a": "text"})


def test_a_provider_is_asked_at_each_commit_and_never_in_mid_step(store):
    store.set_attachment_provider(lambda: {"step": str(store.step).encode()})
    step(store, [1])
    store.checkpoint().wait()
    store.table("t").push([1], [[1, 1]])
    with pytest.raises(StorageError, match="step"):
        store.checkpoint()
    assert store.attachments["step"] == b"1"
    store.end_step()
