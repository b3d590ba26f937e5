"""Click logs to train on, and looks at the stores that training leaves."""

import contextlib
import hashlib
import json
import time

import numpy as np

from embervault.storage import StorageError
from embervault.storage.summary import summarize
from embervault.tools.stores import reading

CRITEO_HEADER = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]


def criteo_rows(count, seed=0):
    """Rows of text in Criteo's format. The first category and the first count tell the label."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        counts = random.integers(-1, 50, 13)
        values = random.integers(0, [4, *[300] * 25])
        label = random.random() < 0.05 + 0.22 * values[0] + 0.2 * (counts[0] > 25)
        cells = [*map(str, counts), *(f"{value * 2654435761 % 2**32:08x}" for value in values)]
        cells[1:] = ["" if random.random() < 0.1 else cell for cell in cells[1:]]
        rows.append([str(int(label)), *cells])
    return rows


def write_rows(path, rows, separator="\t"):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    return path


def contents(location):
    """The sorted ids, their whole records, and the dense weights of a trained store or cluster."""
    with reading(location) as store:
        ids, records = map(
            np.concatenate, zip(*store.table("embeddings").scan_records(), strict=True)
        )
        order = np.argsort(ids)
        dense = store.attachments["keras/model"] + store.attachments["keras/optimizer"]
        return ids[order], records[order], dense


def digest(location):
    return hashlib.sha256(b"".join(map(bytes, contents(location)))).hexdigest()


def result_of(outcome):
    """What must not depend on crashes, caches or shards."""
    assert outcome.code == 0, outcome.err
    return {name: outcome.json[name] for name in ("auc", "logloss", "step", "rows")}


def wait_for_step(folder, step, child):
    """Until the store or shard has a checkpoint at `step` or later, or `child` has ended."""
    while child.poll() is None:
        with contextlib.suppress(ValueError, OSError, StorageError):  # It may not exist yet.
            if any(version.step >= step for version in summarize(folder).versions):
                return
        time.sleep(0.002)


def tf_config(job, index, workers, servers=0):
    """For a cluster on fixed ports, which are free in a private network."""
    cluster = {"worker": [f"127.0.0.1:{2000 + i}" for i in range(workers)]}
    cluster |= {"ps": [f"127.0.0.1:{3000 + i}" for i in range(servers)]} if servers else {}
    return json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
