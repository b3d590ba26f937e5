"""Reading tables from delimited text and Parquet, a chunk at a time, with true line numbers."""

from embervault.storage.extras import require

require("pyarrow", "files")

from embervault.tools.tabular.chunk import MISSING, Chunk  # noqa: E402
from embervault.tools.tabular.layout import column_key  # noqa: E402
from embervault.tools.tabular.sheet import Sheet, open_sheet  # noqa: E402

__all__ = ["MISSING", "Chunk", "Sheet", "column_key", "open_sheet"]
