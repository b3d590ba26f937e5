import numpy as np
import pytest
from support.model import contents

from embervault.storage import SGD, Lifecycle, Score, Zeros


def make(store, **rules):
    return store.table(
        "t", 1, optimizer=SGD(1.0), initializer=Zeros(), lifecycle=Lifecycle(**rules)
    )


def push(table, ids, **counts):
    table.push(ids, np.ones((len(ids), 1)), **counts)


def test_admission_counts_an_id_once_a_push(store):
    table = make(store, min_count=3)
    push(table, [1, 1, 1, 2])
    push(table, [1, 2])
    assert (len(table), table.stats().candidates, table.pull(1)) == (0, 2, 0)
    push(table, [1, 1])
    assert table.contains([1, 2]).tolist() == [True, False]
    assert table.pull(1) == -2  # only the admitting push is applied
    record = table.pull_records([1]).records[0]
    assert (record["count"], record["show"], table.stats().candidates) == (3, 6, 1)


def test_deleting_a_candidate_forgets_its_count(store):
    table = make(store, min_count=2)
    push(table, [1])
    table.delete([1])
    push(table, [1])
    assert len(table) == 0


def test_rows_expire_by_steps(store):
    table = make(store, max_steps_unseen=2)
    for step in range(5):
        push(table, [step])
        store.end_step()
    assert table.shrink() == 3
    assert sorted(contents(table)) == [3, 4]


def test_rows_expire_after_thirty_days_by_default(store):
    table = make(store)
    for day in (0, 1, 2):
        store.set_day(day)
        push(table, [day])
    store.set_day(31)
    table.assign([9], [[1]])
    assert table.shrink() == 1
    assert sorted(contents(table)) == [1, 2, 9]


def test_the_cap_drops_the_longest_unseen_and_then_the_lowest_ids(store):
    table = make(store, max_rows=25)
    for ids in (range(100, 110), range(-20, 20), range(50, 55)):
        push(table, list(ids))
        store.end_step()
    assert table.shrink() == 30
    assert sorted(contents(table)) == [*range(20), *range(50, 55)]
    assert table.shrink() == 0


def test_shrink_decays_counts_and_deletes_low_scores(store):
    table = make(store, score=Score())
    push(table, [1, 2, 3, 3], shows=[8, 9, 1, 1], clicks=[0, 0, 1, 0])
    assert [table.count_above(score) for score in (0.5, 0.85, 1.0, 1.2)] == [3, 2, 1, 0]
    assert table.shrink() == 1  # 0.98 * 0.8 is under the threshold
    ids, records = table.pull_records([1, 2, 3])
    assert ids.tolist() == [2, 3]
    np.testing.assert_allclose(table.spec.scores_of(records), [0.882, 1.078], rtol=1e-6)


def test_the_scores_weights_can_be_set(store):
    table = make(store, score=Score(show_weight=0, click_weight=2, decay=1, threshold=2))
    push(table, [1, 2], shows=[1000, 1], clicks=[0, 1])
    assert table.shrink() == 1
    assert list(contents(table)) == [2]


def test_bad_counts_are_refused(store):
    table = make(store)
    for name, value in ("shows", -1), ("clicks", np.nan):
        with pytest.raises(ValueError, match=name):
            push(table, [1], **{name: [value]})
    assert len(table) == 0
