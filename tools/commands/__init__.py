"""One module for each subcommand.

Module `x` defines the typer-annotated function `x`; a trailing underscore is dropped from the
command's name. `--help` imports them all, so each imports what it works with inside the function.
"""
