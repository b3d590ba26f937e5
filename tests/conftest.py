from support.system import needs


def pytest_runtest_setup(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "pmem" in f"{item.name} {parameters}":
        needs("libpmem2")
