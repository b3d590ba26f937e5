"""The benchmark: `python -m bench --help`. docs/performance.md gives the method and the results."""
