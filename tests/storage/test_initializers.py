import hashlib

import numpy as np
import pytest
from scipy import stats
from support.model import GOLDEN, MASK, mix

import embervault.storage as ev

VOCABULARY, DIM = 4000, 50
CUT = 0.87962566103423978


def cut_normal(mean, stddev):
    return stats.truncnorm(-2, 2, mean, stddev)


def centred_uniform(variance):
    return stats.uniform(-((3 * variance) ** 0.5), 2 * (3 * variance) ** 0.5)


@pytest.fixture
def store(tmp_path):
    with ev.Store(tmp_path) as store:
        yield store


def draw(store, name, initializer):
    table = store.table(name, DIM, initializer=initializer, vocabulary_size=VOCABULARY)
    return table.pull(np.arange(VOCABULARY))


@pytest.mark.parametrize(
    ("initializer", "distribution"),
    [
        (None, stats.uniform(-0.05, 0.1)),
        (ev.RandomUniform(2, 5), stats.uniform(2, 3)),
        (ev.RandomNormal(1, 3), stats.norm(1, 3)),
        (ev.TruncatedNormal(), cut_normal(0, 0.05)),
        (ev.GlorotUniform(), centred_uniform(2 / (VOCABULARY + DIM))),
        (ev.HeUniform(), centred_uniform(2 / VOCABULARY)),
        (ev.LecunUniform(), centred_uniform(1 / VOCABULARY)),
        (ev.GlorotNormal(), cut_normal(0, (2 / (VOCABULARY + DIM)) ** 0.5 / CUT)),
        (ev.HeNormal(), cut_normal(0, (2 / VOCABULARY) ** 0.5 / CUT)),
        (ev.LecunNormal(), cut_normal(0, (1 / VOCABULARY) ** 0.5 / CUT)),
    ],
)
def test_values_follow_the_distribution_independently(store, initializer, distribution):
    rows = draw(store, "t", initializer).astype(np.float64)
    assert stats.kstest(rows.ravel(), distribution.cdf).pvalue > 0.001
    assert rows.std() == pytest.approx(distribution.std(), rel=0.005)
    for a, b in (rows[1:], rows[:-1]), (rows[:, 1:], rows[:, :-1]), (rows[1:, :-1], rows[:-1, 1:]):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01


def test_constants(store):
    for name, (initializer, value) in enumerate(
        [(ev.Zeros(), 0), (ev.Ones(), 1), (ev.Constant(0.1), 0.1)]
    ):
        assert (draw(store, str(name), initializer) == np.float32(value)).all()


def test_seeds_are_honoured_and_default_ones_differ(store):
    a, b, c = (
        draw(store, name, ev.RandomNormal(seed=seed))
        for name, seed in [("a", 1), ("b", 1), ("c", 2)]
    )
    assert np.array_equal(a, b)
    assert (a != c).mean() > 0.999
    assert (draw(store, "d", None) != draw(store, "e", None)).mean() > 0.999


def test_an_array_gives_the_rows_once(store):
    start = np.arange(12.0).reshape(4, 3)
    table = store.table("t", initializer=start, optimizer=ev.SGD(1.0))
    table.push([1], np.ones((1, 3)))
    resumed = store.table("t", initializer=start)
    assert np.array_equal(resumed.pull(np.arange(4)), start - np.array([[0], [1], [0], [0]]))
    assert resumed.spec.vocabulary_size == 4


def test_the_normal_quantiles_never_change():
    """Every stored table's unseen rows depend on them."""
    knots = [kind(0, 1).knots(None, 1) for kind in (ev.RandomNormal, ev.TruncatedNormal)]
    assert hashlib.sha256(np.concatenate(knots).tobytes()).hexdigest()[:16] == "9f64d5dc424f8b20"


def test_the_text_hash_is_the_documented_one():
    def h(text, key):
        words = [int.from_bytes(text[i : i + 8], "little") for i in range(0, len(text), 8)]
        total = sum(mix(word + key + (i + 1) * GOLDEN & MASK) for i, word in enumerate(words))
        return mix(key + len(text) * GOLDEN + total & MASK)

    values = ["", "a", "a\0", "12345678", "123456789", "ünïcödé" * 5]
    for salt in ("", "column"):
        expected = [h(value.encode(), h(salt.encode(), 0)) for value in values]
        assert ev.hash_text(values, salt).view(np.uint64).tolist() == expected
