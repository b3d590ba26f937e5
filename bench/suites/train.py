"""The train command

`embervault train` runs one epoch over a generated file of 1 GB in Criteo's format, with its default
options but for the batch size. *Reading* is one pass that parses, checks and hashes the file on one
thread. *The model alone* takes the same steps on batches that are already in memory. The command
reads the file twice: once to check it, and once on another thread while it trains. Its AUC must
show that it learned, and its table must have one row for each distinct training value.
"""

import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.cell import Cell
from bench.replay import require
from bench.run import Part, Run

_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_BYTES_A_LINE = 266
_MODEL_EXAMPLES = 400_000
_RATE = "examples/s"


def _write_log(path: Path, examples: int) -> int:
    """Write generated examples as Criteo's text. Returns the distinct values that will train."""
    import pyarrow as pa
    import pyarrow.csv

    from embervault.tools.training.generated import Generated

    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    seen, training = [], examples - examples // 10
    with path.open("wb") as file:
        for ids, counts, labels in Generated(examples, seed=0).read():
            values = np.ascontiguousarray(ids.T).astype(np.uint32)
            digits = _HEX[values[..., None] >> np.arange(28, -4, -4, dtype=np.int32) & 15]
            numbers = [labels, *counts.T]
            columns = [pa.array(column.astype(np.int32)) for column in numbers]
            columns += [pa.array(column.view("S8")[:, 0], pa.string()) for column in digits]
            pyarrow.csv.write_csv(pa.table(columns, list(map(str, range(40)))), file, options)
            keys = values[:, : max(training, 0)] + (np.arange(26) << 32)[:, None]
            seen.append(pa.array(keys.ravel()).unique())
            training -= len(labels)
    return len(pa.chunked_array(seen).unique())


def _model_alone(logs: Any, folder: Path, examples: int, batch_size: int) -> float:
    from embervault.tools.training.roles import prepare_tensorflow

    prepare_tensorflow()
    from embervault.storage import Store
    from embervault.tfbridge.cluster import Task
    from embervault.tfbridge.deepfm import Shape, Trainer
    from embervault.tools.training.examples import batches

    ready = batches(logs, 0, examples, batch_size)
    first, *rest = itertools.islice(ready, _MODEL_EXAMPLES // batch_size)
    with Store(folder) as store:
        trainer = Trainer(store, Shape(26, 13, 16, 0.05, 0), Task().join(), {})
        trainer.train(*first)
        start = time.perf_counter()
        for batch in rest:
            trainer.train(*batch)
        return sum(batch.size for batch in rest) / (time.perf_counter() - start)


def _from_a_file(run: Run, batch_size: int) -> Iterator[Cell]:
    from embervault.tools.training.columns import Columns, open_log
    from embervault.tools.training.logs import Logs

    path, examples = run.folder / "clicks.tsv", run.size(10**9, 3 * 10**7) // _BYTES_A_LINE
    rows = _write_log(path, examples)
    logs, size = Logs([open_log(path, None)], Columns()), path.stat().st_size
    start = time.perf_counter()
    require(sum(piece.size for piece in logs.read()) == examples, "every line is read")
    reading = time.perf_counter() - start
    model = _model_alone(logs, run.folder / "alone", examples, batch_size)

    command = [sys.executable, "-m", "embervault.tools", "train", str(path), "--json"]
    command += [f"--store={run.folder / 'store'}", f"--batch-size={batch_size}"]
    start = time.perf_counter()
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    whole = time.perf_counter() - start
    require(result["rows"] == rows, "each distinct value has one row")
    require(result["auc"] > run.size(0.75, 0.55), "the model has learned")

    beside: dict[str, Any] = {"peer": "the model alone", "theirs": model, "higher_is_better": True}
    case, speed = f"batch {batch_size}", f"{size / reading / 1e6:.0f} MB/s"
    yield Cell(f"{case}: reading", examples / reading, _RATE, note=speed, **beside)
    yield Cell(f"{case}: training from the file", result["examples_per_second"], _RATE, **beside)
    note = f"{size / 1e9:.2f} GB, AUC {result['auc']:.3f}"
    yield Cell(f"{case}: the whole command", whole, "s", note=note)
    share = 100 * 2 * reading / (0.9 * examples / model)
    yield Cell(f"{case}: both readings, as a share of the model's time", share, "%", target=100)


PARTS: dict[str, Part] = {
    f"batch{size}": partial(_from_a_file, batch_size=size) for size in (256, 4096)
}
