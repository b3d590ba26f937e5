"""After kill -9 at any moment, every kept version is whole and the run resumes bit for bit."""

import pytest
from support import programs
from support.steady_run import BACKENDS, EMULATED_PMEM


@pytest.mark.parametrize("kills", [50, pytest.param(500, marks=pytest.mark.soak)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_killed_run_resumes_on_the_same_bits(backend, kills):
    output = programs.run("kill_loop", backend, kills, kills, variables=EMULATED_PMEM)
    print(output)
    assert int(output.split()[0]) >= kills
