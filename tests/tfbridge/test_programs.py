"""Whole programs, each in a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parent.parent

MEMORY = """
import re, numpy as np, tensorflow as tf
from pathlib import Path
from tensorflow import keras
from embervault.storage import Store
from embervault.tfbridge import Embedding, export, use_store

def anonymous():
    return int(re.search(r"RssAnon:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

import threading, time
peak = 0
def watch():
    global peak
    while True:
        peak = max(peak, anonymous())
        time.sleep(0.005)

with Store("store", cache_bytes=2**24) as store, use_store(store):
    model = keras.Sequential([keras.Input((), dtype="int64"), Embedding(None, 1024, name="wide")])
    for first in range(0, 128_000, 2000):
        store.table("wide").assign(np.arange(first, first + 2000), np.full((2000, 1024), first))
    checkpoint = tf.train.Checkpoint(model=model)
    before = anonymous()
    threading.Thread(target=watch, daemon=True).start()
    model.save("model.keras")
    model.save_weights("model.weights.h5")
    checkpoint.write("checkpoint")
    export(model, "exported")
    for load in (
        lambda: model.load_weights("model.weights.h5"),
        lambda: checkpoint.read("checkpoint"),
        lambda: keras.models.load_model("model.keras"),
    ):
        store.clear()
        load()
        assert len(store.table("wide")) == 128_000
    print(peak - before)
"""


def run(*arguments, folder, **variables):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_an_example_learns(example, tmp_path):
    assert float(re.search(r"^accuracy (\S+)", run(example, folder=tmp_path), re.M)[1]) > 0.95


def test_a_table_far_larger_than_the_cache_streams(tmp_path):
    table_bytes = 128_000 * 1024 * 4
    assert int(run("-c", MEMORY, folder=tmp_path)) < table_bytes / 2


def test_everything_under_tf_keras():
    topics = "converting embedding exporting optimizer recovery saving strategies"
    files = [HERE / f"test_{topic}.py" for topic in topics.split()]
    options = "-q", "-x", "-p", "no:cacheprovider"
    assert " passed" in run("-m", "pytest", *options, *files, folder=ROOT, TF_USE_LEGACY_KERAS="1")
