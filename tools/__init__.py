"""The `embervault` command, and the Python API beneath it.

The names here are imported at their first use, so that the command starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

_MODULES = {
    "compact_store": "maintenance",
    "diff_versions": "diffing",
    "export_table": "exchange.exporting",
    "export_tables": "exchange.exporting",
    "get_rows": "getting",
    "import_table": "exchange.importing",
    "import_tables": "exchange.importing",
    "inspect_store": "inspecting",
    "name_version": "maintenance",
    "read_allow_list": "exchange.allow_list",
    "release_version": "maintenance",
    "repair_store": "repairing",
    "reshard_store": "resharding",
    "revert_store": "maintenance",
    "shrink_store": "maintenance",
    "verify_store": "verifying",
    "write_report": "report.page",
}

if TYPE_CHECKING:
    from embervault.tools.diffing import diff_versions as diff_versions
    from embervault.tools.exchange.allow_list import read_allow_list as read_allow_list
    from embervault.tools.exchange.exporting import export_table as export_table
    from embervault.tools.exchange.exporting import export_tables as export_tables
    from embervault.tools.exchange.importing import import_table as import_table
    from embervault.tools.exchange.importing import import_tables as import_tables
    from embervault.tools.getting import get_rows as get_rows
    from embervault.tools.inspecting import inspect_store as inspect_store
    from embervault.tools.maintenance import compact_store as compact_store
    from embervault.tools.maintenance import name_version as name_version
    from embervault.tools.maintenance import release_version as release_version
    from embervault.tools.maintenance import revert_store as revert_store
    from embervault.tools.maintenance import shrink_store as shrink_store
    from embervault.tools.repairing import repair_store as repair_store
    from embervault.tools.report.page import write_report as write_report
    from embervault.tools.resharding import reshard_store as reshard_store
    from embervault.tools.verifying import verify_store as verify_store
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
