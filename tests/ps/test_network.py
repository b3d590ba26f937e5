"""A real link, with TLS and a token, cut briefly and then for longer than the timeout."""

import json
import subprocess
import sys
from pathlib import Path

from support import cut_link
from support.cluster_worker import digest, train
from support.system import needs

from embervault.storage import Store


def test_a_cut_link_hangs_nobody_and_changes_no_bit(tmp_path):
    needs("namespaces", "ip", "nsenter")
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "support.cut_link"]
    tests = Path(cut_link.__file__).parents[1]
    seen = json.loads(subprocess.check_output([*command, tmp_path], cwd=tests, timeout=200))
    with Store(tmp_path / "embedded") as store:
        train(store, cut_link.STEPS)
        store.checkpoint().wait()
        assert seen["digest"] == digest(store)
    assert "needs TLS" in seen["refusal"]
    assert seen["stalled_seconds"] > 0.4
    assert f"no answer from {cut_link.FAR}" in seen["gave_up"]
    assert seen["waited_seconds"] < 10 * cut_link.TIMEOUT
    assert seen["resumed_from"] == 6
