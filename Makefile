# Every target sets up what it needs in .venv. PYTHON= names the interpreter that creates it.
PYTHON ?= $(shell python3.11 -c '' 2>/dev/null && echo python3.11 || echo python3)
BIN := .venv/bin
INSTALLED := .venv/.installed
BENCH_INSTALLED := .venv/.bench-installed
# SCALE-Sim needs an older NumPy, so it has an environment of its own.
SCALESIM := .venv/scalesim
SCALESIM_PYTHON ?= $(SCALESIM)/bin/python
# The newest JAX needs a newer Python than the rest, so it too has an environment of its own.
NEWEST := .venv/newest-jax
NEWEST_PYTHON ?= python3.12

.PHONY: help setup demo test test-slow test-newest-jax lint notebooks bench

help:
	@echo "make setup      install tpusim and its development tools in .venv"
	@echo "make demo       run a layer of distilgpt2 on a simulated v5e (downloads 350 MB)"
	@echo "make test       the default tests"
	@echo "make test-slow  the long tests, and those that need a download"
	@echo "make test-newest-jax  the tests that use JAX, on its newest release"
	@echo "make lint       style, types and the order of the layers"
	@echo "make notebooks  run the notebooks, and save their outputs in them"
	@echo "make bench      speed and memory beside the peers; BENCH='matmul memory' picks some"

setup: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/python examples/distilgpt2_inputs.py demo
	cd demo && ../$(BIN)/tpusim run matmul \
		x.npy model.safetensors:transformer.h.0.mlp.c_fc.weight \
		--chip v5e --dtype bf16 --set bm=256 --check

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-slow: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 2 -m slow

test-newest-jax: $(NEWEST)/.installed
	$(NEWEST)/bin/pytest --numprocesses auto --maxprocesses 2 \
		tests/importers/jaxpr tests/importers/stablehlo tests/emulator tests/spmd tests/cli/test_jax_programs.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(INSTALLED)
	$(BIN)/python -m tests.test_notebooks

bench: $(BENCH_INSTALLED) $(if $(filter $(SCALESIM)/%,$(SCALESIM_PYTHON)),$(SCALESIM)/.installed)
	SCALESIM_PYTHON="$(SCALESIM_PYTHON)" $(BIN)/python -m benchmarks $(BENCH)

$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

$(BENCH_INSTALLED): $(INSTALLED)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev,bench]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "error: tpusim needs Python 3.11 or later; name one with PYTHON=" >&2; exit 1; }
	$(PYTHON) -m venv .venv

$(SCALESIM)/.installed: | $(BIN)/pip
	$(BIN)/python -m venv $(SCALESIM)
	$(SCALESIM)/bin/python -m pip install --quiet --disable-pip-version-check \
		scalesim==3.0.0 'numpy<2.4'
	@touch $@

$(NEWEST)/.installed: pyproject.toml | $(BIN)/pip
	@$(NEWEST_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12))' || \
		{ echo "error: the newest JAX needs Python 3.12; name one with NEWEST_PYTHON=" >&2; exit 1; }
	$(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --disable-pip-version-check \
		--editable '.[test]' jax==0.12.2
	@touch $@
