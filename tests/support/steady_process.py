"""The steady run in a process of its own: `python -m support.steady_process ROLE FOLDER ...`."""

import sys

from support import steady_run

from embervault.storage import StorageError, Store


def write(folder, backend):
    """Train up to each step that standard input names, and say when that is durable."""
    with steady_run.open_writer(folder, backend, keep=1) as store:
        for line in sys.stdin:
            while store.step < int(line):
                steady_run.busy_step(store)
            steady_run.checkpoint(store).wait()
            print(store.stats().compacted_bytes, flush=True)


def hold(folder):
    """Keep a version open until killed."""
    with Store(folder, readonly=True) as store:
        print(store.step, flush=True)
        sys.stdin.read()


def try_backends(folder, *backends):
    """Say what opening with each backend gives."""
    for backend in backends:
        try:
            with Store(folder, backend=backend, autocommit=False) as store:
                print(store.backend, store.step, store.stats().emulated)
        except StorageError as error:
            print(error)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
