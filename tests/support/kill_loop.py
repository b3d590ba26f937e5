"""Kill a training process again and again: `python -m support.kill_loop BACKEND KILLS SEED`.

Each victim is forked from this process, which has already paid for the imports.
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from support import steady_run

from embervault.storage.summary import is_store


def train(folder, backend, reports):
    """After each step, report the step of the last checkpoint that is known to be durable."""
    store = steady_run.open_writer(folder, backend, threads=2)
    durable, in_flight = store.step, []
    while store.step < steady_run.STEPS:
        if started := steady_run.busy_step(store):
            in_flight.append((started, store.step))
        while in_flight and in_flight[0][0].done():
            durable = in_flight.pop(0)[1]
        os.write(reports, bytes([durable]))
    store.close()


def run_victim(folder, backend, chance):
    """Returns whether it was killed, and the last step that it reported durable."""
    receiving, sending = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            train(folder, backend, sending)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(sending)
    with os.fdopen(receiving, "rb", buffering=0) as pipe:
        reports = b"".join(pipe.read(1) for _ in range(chance.choice([0, 0, 1, 3, 6, 12, 24])))
        time.sleep(chance.uniform(0, 0.004 if reports else 0.015))
        os.kill(pid, signal.SIGKILL)
        reports += pipe.readall()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL), f"the trainer ended with {code}"
    return bool(code), max(reports, default=0)


def main(backend, kills_wanted, seed):
    chance, kills, runs, step = random.Random(seed), 0, 0, 0
    steady_run.expected_states()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent:
        folder = Path(parent, "store")
        while kills < kills_wanted or step:
            was_killed, durable = run_victim(folder, backend, chance)
            kills += was_killed
            durable = max(durable, step)
            step = steady_run.check_all_versions(folder) if is_store(folder) else 0
            assert step >= durable, f"step {durable} was durable, but the store is at {step}"
            if step == steady_run.STEPS:
                shutil.rmtree(folder)
                runs, step = runs + 1, 0
    print(f"{kills} kills in {runs} runs on {backend}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
