"""`python -m embervault.tools` is the `embervault` command."""

from embervault.tools.cli import main

main()
