"""Calls into another Python process, which may live in another environment.

Arguments and results are JSON, one line each. The worker's own output goes to standard error.
"""

import json
import os
import pkgutil
import subprocess
import sys
import traceback
from dataclasses import dataclass
from typing import Any, Self

from bench.environments import OURS, Environment


class WorkerError(RuntimeError):
    """A call raised in the worker, or the worker died."""


class Worker:
    """A process that keeps its imports and its objects between calls."""

    def __init__(self, environment: Environment = OURS, **variables: str) -> None:
        self._process = subprocess.Popen(
            [environment.python(), "-m", "bench.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment.process_variables() | variables,
        )

    def call(self, function: str, /, **arguments: Any) -> Any:
        """The result of `"package.module:function"`."""
        return self.request(target=function, arguments=arguments)

    def create(self, factory: str, /, **arguments: Any) -> "Remote":
        """Call `"package.module:Class"`, and keep the result in the worker."""
        return Remote(self, self.request(target=factory, arguments=arguments, keep=True))

    def request(self, **request: Any) -> Any:
        """Send one request of those that `_answer` takes, and wait for the reply."""
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request, default=_plain), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise WorkerError(f"the worker died with status {self._process.wait()} in {request}")
        reply = json.loads(line)
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply["result"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


@dataclass(frozen=True)
class Remote:
    """An object that a worker keeps."""

    worker: Worker
    handle: int

    def call(self, method: str, /, **arguments: Any) -> Any:
        """The result of one of its methods."""
        return self.worker.request(target=method, arguments=arguments, owner=self.handle)

    def drop(self) -> None:
        """Let the worker free it."""
        self.worker.request(target=None, arguments={}, owner=self.handle)


def _plain(value: Any) -> Any:
    """Paths and NumPy's values, as JSON holds them."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()


def _answer(
    kept: list[Any],
    target: str | None,
    arguments: dict[str, Any],
    owner: int | None = None,
    keep: bool = False,
) -> Any:
    if target is None:
        assert owner is not None
        kept[owner] = None
        return None
    function = pkgutil.resolve_name(target) if owner is None else getattr(kept[owner], target)
    result = function(**arguments)
    if not keep:
        return result
    kept.append(result)
    return len(kept) - 1


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    kept: list[Any] = []
    for line in sys.stdin:
        try:
            reply = json.dumps({"result": _answer(kept, **json.loads(line))}, default=_plain)
        except Exception:
            reply = json.dumps({"error": traceback.format_exc()})
        print(reply, file=replies, flush=True)
    sys.stdout.flush()
    os._exit(0)  # Peers take seconds to free their tables row by row.


if __name__ == "__main__":
    _serve()
