"""Processes that start with TensorFlow already imported, in a network of their own.

Importing it costs seconds, and its servers listen on every interface. So one process enters a
private network, imports it, and forks a child for each request.
"""

import contextlib
import importlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

from support.command import Outcome
from support.system import needs


class Child:
    def __init__(self, zygote, pid, output):
        self._zygote, self.pid, self._output = zygote, pid, output
        self._code = None

    def poll(self):
        if self._code is None:
            self._code = self._zygote.ask(poll=self.pid)
        return self._code

    def kill(self, number=signal.SIGKILL):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, seconds=120):
        deadline = time.monotonic() + seconds
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        out, err = (Path(f"{self._output}.{stream}").read_text() for stream in ("out", "err"))
        assert self.poll() is not None, f"it hangs: {err}"
        return Outcome(self._code, out, err)


class Zygote:
    def __init__(self, folder, **variables):
        needs("namespaces")
        self._folder, self._numbers, self._children = folder, itertools.count(), []
        path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | variables | {"PYTHONPATH": path},
        )

    def ask(self, **request):
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def call(self, function, *arguments, **variables):
        """Start `module:name` on JSON arguments, with more environment variables."""
        output = self._folder / f"child-{next(self._numbers)}"
        for stream in "out", "err":
            Path(f"{output}.{stream}").touch()
        pid = self.ask(function=function, arguments=arguments, variables=variables, output=output)
        self._children.append(Child(self, pid, output))
        return self._children[-1]

    def command(self, *arguments, **variables):
        """Start `embervault` with these arguments."""
        return self.call("embervault.tools.cli:main", list(map(str, arguments)), **variables)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in self._children:
            child.kill()
        self._process.communicate()


def _run(function, arguments, variables, output):
    code = 1
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or `mpirun` would read our requests
        for descriptor, stream in (1, "out"), (2, "err"):
            os.dup2(os.open(f"{output}.{stream}", os.O_WRONLY | os.O_APPEND), descriptor)
        os.environ.update(variables)
        module, name = function.split(":")
        getattr(importlib.import_module(module), name)(*arguments)
        code = 0
    except SystemExit as stop:
        code = int(stop.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(code)


def _serve():
    from embervault.tools.training.isolation import dying_with_this_process, enter_private_network

    enter_private_network()
    importlib.import_module("embervault.tools.training.roles").prepare_tensorflow()
    importlib.import_module("embervault.tools.training.worker")
    die_with_the_zygote = dying_with_this_process()
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            reply = os.waitstatus_to_exitcode(status) if pid else None
        elif not (reply := os.fork()):
            die_with_the_zygote()
            _run(**request)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
