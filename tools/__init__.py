"""The `embervault` command, and the Python API beneath it."""
