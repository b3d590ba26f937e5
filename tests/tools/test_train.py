import random
import signal
import time

import numpy as np
import pytest
from support.training import (
    contents,
    criteo_rows,
    digest,
    result_of,
    wait_for_step,
    write_rows,
)
from support.zygote import Zygote

from embervault.storage import Store, hash_text
from embervault.storage.summary import summarize

ROWS = criteo_rows(3000)
STEPS = 3 * 85


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("train")


@pytest.fixture(scope="module")
def zygote(folder):
    with Zygote(folder) as started:
        yield started


@pytest.fixture(scope="module")
def train(zygote, folder):
    data = write_rows(folder / "clicks.tsv", ROWS)
    usual = ["--batch-size", 32, "--epochs", 3, "--dim", 4, "--json"]
    return lambda store, *more, data=data: zygote.command(
        "train", data, "--store", store, *usual, *more
    )


@pytest.fixture(scope="module")
def undisturbed(train, folder):
    return train(folder / "undisturbed").wait(), folder / "undisturbed"


def test_it_learns_and_reports(undisturbed):
    outcome, store = undisturbed
    result = result_of(outcome)
    assert result["auc"] > 0.68 and result["logloss"] < 0.66
    assert (result["step"], outcome.json["resumed_from_step"]) == (STEPS, 0)
    assert "Counts (13): I1, I2" in outcome.err and "Categories (26): C1, C2" in outcome.err
    trained = [hash_text([row[14 + i] for row in ROWS[:2700]], f"c{i + 1}") for i in range(26)]
    assert contents(store)[0].tolist() == np.unique(trained).tolist()
    assert result["rows"] == len(np.unique(trained))


def test_the_last_tenth_is_only_scored(train, undisturbed, tmp_path):
    flipped = [*ROWS[:2700], *([1 - int(row[0]), *row[1:]] for row in ROWS[2700:])]
    outcome = train(tmp_path / "run", data=write_rows(tmp_path / "a.tsv", flipped)).wait()
    assert digest(tmp_path / "run") == digest(undisturbed[1])
    assert outcome.json["auc"] == pytest.approx(1 - undisturbed[0].json["auc"])


def test_a_finished_run_is_only_scored_again(train, undisturbed):
    first, store = undisturbed
    before = summarize(store).versions
    again = train(store).wait()
    assert result_of(again) == result_of(first) and again.json["resumed_from_step"] == STEPS
    assert summarize(store).versions == before


def test_more_epochs_and_a_stop_signal_continue_the_same_run(train, undisturbed, tmp_path):
    assert result_of(train(tmp_path, "--epochs", 1).wait())["step"] == 85
    child = train(tmp_path, "--checkpoint-steps", 1)
    wait_for_step(tmp_path, 90, child)
    child.kill(signal.SIGTERM)
    stopped, step = child.wait(), summarize(tmp_path).versions[-1].step
    assert stopped.code == 143 and f"Stopped and saved at step {step}." in stopped.err
    last = train(tmp_path).wait()
    assert last.json["resumed_from_step"] == step < STEPS
    assert (result_of(last), digest(tmp_path)) == (
        result_of(undisturbed[0]),
        digest(undisturbed[1]),
    )


def check_kills(train, undisturbed, store, seed, tenth, kills):
    moments = random.Random(seed)
    table_bytes = contents(undisturbed[1])[1].nbytes
    options = ["--checkpoint-steps", 7, *(["--cache", table_bytes // 10] if tenth else [])]
    for step in sorted(moments.sample(range(STEPS - 60), kills)):
        child = train(store, *options)
        if moments.random() < 0.25 and kills > 2:
            time.sleep(moments.uniform(0, 1.5))  # while it starts or restores
        else:
            wait_for_step(store, step, child)
            time.sleep(moments.uniform(0, 0.03))
        child.kill()
        assert child.wait().code in (0, -signal.SIGKILL)
    last = train(store, *options).wait()
    assert (result_of(last), digest(store)) == (result_of(undisturbed[0]), digest(undisturbed[1]))
    return last.json


@pytest.mark.parametrize("tenth", [False, True], ids=["all cached", "a tenth cached"])
def test_a_killed_run_ends_with_the_same_bits(train, undisturbed, tmp_path, tenth):
    last = check_kills(train, undisturbed, tmp_path, 1, tenth, kills=2)
    assert 0 < last["resumed_from_step"] < STEPS
    assert not tenth or last["cache_hit_rate"] < 0.5


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(20))
def test_many_kills_end_with_the_same_bits(train, undisturbed, tmp_path, seed):
    check_kills(train, undisturbed, tmp_path, seed, tenth=seed % 2, kills=5)


@pytest.mark.parametrize(
    ("options", "rows", "reason"),
    [
        (["--dim", 8, "--seed", 3], ROWS, "--dim was 4, not 8; --seed was 0, not 3."),
        (["--ignore", "C3"], ROWS, "its categories included c3."),
        (["--epochs", 2], ROWS, "pass --epochs 3 or more"),
        ([], ROWS[1:], "its data had 3,000 examples, not 2,999."),
        ([], ROWS[::-1], "its data had other values"),
    ],
)
def test_another_run_is_refused_with_the_reason(
    train, undisturbed, tmp_path, options, rows, reason
):
    store = undisturbed[1]
    before = summarize(store).versions
    outcome = train(store, *options, data=write_rows(tmp_path / "a.tsv", rows)).wait()
    assert outcome.code == 2 and reason in outcome.err
    assert summarize(store).versions == before


def test_a_store_of_someone_else_is_left_alone(train, tmp_path):
    with Store(tmp_path / "theirs") as store:
        store.table("embeddings", 5).assign([1], np.ones((1, 5)))
        assert train(tmp_path / "theirs").wait().code == 3
    outcome = train(tmp_path / "theirs").wait()
    assert outcome.code == 2 and "not made by `embervault train`" in outcome.err
    (tmp_path / "notes.txt").write_text("mine")
    assert train(tmp_path).wait().code != 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "theirs"]


def test_a_run_that_diverges_says_so_in_one_line(train, tmp_path):
    outcome = train(tmp_path, "--learning-rate", 1e30).wait()
    assert outcome.code == 2 and "--learning-rate" in outcome.err.splitlines()[-1]
    assert "Traceback" not in outcome.err


def test_with_no_file_it_learns_generated_data(zygote, tmp_path):
    outcome = zygote.command("train", "--store", tmp_path, "--examples", 40_000).wait()
    assert "generates Criteo-shaped data" in outcome.err
    shown = dict(line.split("  ", 1) for line in outcome.out.splitlines())
    assert float(shown["AUC"]) > 0.7
    assert {"Log loss", "Examples/s", "Rows", "Cache hit rate", "Checkpoints"} < shown.keys()


def test_a_file_with_no_counts_trains(zygote, tmp_path):
    rows = [["user", "ad", "click"], *([i % 9, "xy"[i % 2], i % 2] for i in range(400))]
    data = write_rows(tmp_path / "a.csv", rows, ",")
    options = ["--label", "click", "--batch-size", 8, "--json"]
    result = result_of(zygote.command("train", data, "--store", tmp_path / "run", *options).wait())
    assert (result["auc"], result["rows"]) == (1, 11)
