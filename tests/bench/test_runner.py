"""The benchmark runs, catches wrong results, and keeps its records and its page in step."""

import subprocess
import sys
from dataclasses import asdict

import pytest

from bench import records, report
from bench.cell import Cell
from bench.environments import ROOT
from bench.formulas import FORMULAS
from bench.ours import Ours
from bench.replay import WrongResultError
from bench.worker import Worker, WorkerError


def test_a_quick_run_prints_its_cells_and_leaves_nothing(tmp_path):
    recorded = records.load("lifecycle")
    parts = ["--only", "dim16", "--only", "shr*"]
    command = [sys.executable, "-m", "bench", "lifecycle", *parts, "--quick", "--data", tmp_path]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "uniform, dim 16" in output and "ns a row" in output and "dim 64" not in output
    assert records.load("lifecycle") == recorded
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("optimizer", FORMULAS)
def test_the_replay_accepts_every_step_and_misses_no_lost_one(tmp_path, optimizer):
    with Ours(3000, 9, optimizer, tables=2, path=tmp_path / "store") as ours:
        assert len(ours.time(pattern="zipf", steps=3, ids=4000)) == 3
        assert len(ours.time(pattern="uniform", steps=2, ids=4000, bag=4)) == 2
        plan = ours.plan("uniform", 2, 4000)
        del plan.batches[-1]
        ours.execute(plan)
        with pytest.raises(WrongResultError, match="differ from the replay"):
            ours.check()


def test_a_worker_reports_an_error_and_goes_on():
    with Worker() as worker:
        with pytest.raises(WorkerError, match="it is not true that pigs fly"):
            worker.call("bench.replay:require", condition=False, what="pigs fly")
        assert worker.call("bench.replay:sample_of", rows=600) == [0, 251, 502]


def test_a_rerun_replaces_only_its_own_part_of_the_page(tmp_path):
    def record(part, ours):
        cell = Cell(f"case {part}", ours, "ms", peer="tf-index", theirs=12, target=2)
        records.save("headline", part, [asdict(cell)], 1, tmp_path)
        report.write(tmp_path, tmp_path)

    page = tmp_path / "performance.md"
    page.write_text(f"The method.\n{report.MARKER}\nStale.")
    record("tf-index", 3)
    record("tfra", 4)
    record("tfra", 8)
    text = page.read_text()
    assert text.startswith("The method.") and "Stale" not in text and "3.00x" not in text
    assert "| case tf-index | 3 ms | tf-index: 12 ms | 4.00x | ≥ 2x, met |" in text
    assert "| case tfra | 8 ms | tf-index: 12 ms | 1.50x | ≥ 2x, **missed** |" in text
    assert "1 of 2 targets are met" in text and "no results: `fbgemm`." in text
    assert "4.0x" in (tmp_path / "headline.svg").read_text()
