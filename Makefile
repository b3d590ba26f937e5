PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard ffi/engine/* tfbridge/ops/*) ffi/build.py setup.py

.PHONY: demo test test-engine lint soak bench build clean

demo: .venv/tensorflow.installed .venv/built
	$(BIN)/embervault train --store demo-store

test: .venv/test.installed .venv/built
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

test-engine:
	$(MAKE) -C tests/engine test

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports
	$(MAKE) -C tests/engine warnings

soak: .venv/test.installed .venv/built
	$(MAKE) -C tests/engine soak
	$(BIN)/python -m pytest -q -m soak

bench: .venv/test.installed .venv/built
	$(BIN)/python -m bench
	$(BIN)/python -m bench.report

build:
	$(BIN)/python setup.py -q build_ext --inplace

clean:
	rm -rf .venv build demo-store *.egg-info ffi/*.so tfbridge/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installing builds the C as well.
.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]' 'setuptools>=70.1'
	touch $@ .venv/built

.venv/built: $(NATIVE)
	$(MAKE) build
	touch $@
