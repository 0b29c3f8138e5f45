# `make demo` and `make test` set up everything that they need, in .venv.

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-haswell lint clean

demo: .venv/base.installed
	$(BIN)/python examples/binary_net/demo.py

test: .venv/test.installed
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto

# As on an x86 with AVX2 and no VNNI, where some of onnxruntime's 8-bit kernels saturate.
test-haswell: .venv/test.installed
	qemu-x86_64 -cpu Haswell $(BIN)/python -m pytest $$(grep -rl mark.processor tests --include=*.py) -m processor

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/test.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@
