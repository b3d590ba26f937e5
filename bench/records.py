"""The committed results: one JSON file a suite, in which a rerun replaces only its own parts."""

import json
from pathlib import Path
from typing import Any

from bench import machine, suites

FOLDER = Path(__file__).with_name("results")


def load(suite: str, folder: Path = FOLDER) -> dict[str, dict[str, Any]]:
    """The `machine`, `seconds` and `cells` of each part that has been run."""
    path = folder / f"{suite}.json"
    return dict(json.loads(path.read_text())) if path.exists() else {}


def save(
    suite: str, part: str, cells: list[dict[str, Any]], seconds: float, folder: Path = FOLDER
) -> None:
    """Record one part, and forget the parts that the suite no longer has."""
    parts = load(suite, folder)
    parts[part] = {"machine": machine.describe(), "seconds": round(seconds), "cells": cells}
    current = {name: parts[name] for name in suites.load(suite).PARTS if name in parts}
    rounded = json.loads(json.dumps(current), parse_float=lambda text: float(f"{float(text):.5g}"))
    (folder / f"{suite}.json").write_text(json.dumps(rounded, indent=1) + "\n")
