"""Real file systems that are full or read-only, mounted where only the test's process sees them."""

import pytest
from support import programs
from support.steady_run import BACKENDS, EMULATED_PMEM
from support.system import needs

SCENARIOS = [
    "fills_up",
    "is_full_from_the_start",
    "fails_in_the_background",
    "is_read_only",
    "is_read_only_to_the_reader",
]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_disk_that(scenario, backend, tmp_path):
    needs("namespaces", "mount")
    unshare = ["unshare", "--map-root-user", "--mount"]
    programs.run("small_disk", scenario, backend, tmp_path, before=unshare, variables=EMULATED_PMEM)
