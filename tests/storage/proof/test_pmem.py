"""The pmem backend where there is no persistent memory, and where there is no libpmem2."""

import pytest
from support import programs, steady_run


@pytest.fixture
def no_library(tmp_path):
    """The loader gives up at the first file of the name."""
    (tmp_path / "libpmem2.so.1").touch()
    return {"LD_LIBRARY_PATH": str(tmp_path)}


def opening(folder, *backends, variables=None):
    output = programs.run("steady_process", "try_backends", folder, *backends, variables=variables)
    return output.splitlines()


def test_without_the_library_the_error_says_what_to_install(tmp_path, no_library):
    refusal, fallback = opening(tmp_path / "store", "pmem", "auto", variables=no_library)
    assert "install libpmem2" in refusal
    assert fallback == "mmap 0 False"


def test_a_pmem_store_is_called_emulated_and_opens_without_the_library(tmp_path, no_library):
    folder = tmp_path / "store"
    with steady_run.open_writer(folder, "pmem") as store:
        steady_run.train_step(store)
        steady_run.checkpoint(store)
    assert opening(folder, "auto") == ["pmem 1 True"]
    assert opening(folder, "mmap", variables=no_library) == ["mmap 1 False"]
    assert steady_run.check_all_versions(folder) == 1
