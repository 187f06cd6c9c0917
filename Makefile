PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin

# The releases that the tests are known to pass on. `make test-newest` tries those of today.
CONSTRAINTS ?= constraints.txt
INSTALL = $(BIN)/python -m pip install --quiet --only-binary :all: $(addprefix --constraint ,$(CONSTRAINTS))

.PHONY: demo test test-newest pin lint docs bench

demo: $(VENV)/.demo
	$(BIN)/sarcfar demo -o demo

test: $(VENV)/.everything
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

test-newest:
	rm -rf build/newest
	$(MAKE) test VENV=build/newest CONSTRAINTS=

pin: test-newest
	build/newest/bin/python -m pip freeze --exclude-editable > build/constraints.txt
	mv build/constraints.txt constraints.txt

docs: $(VENV)/.everything
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/site
	@echo "open build/site/docs/index.html"

lint: $(VENV)/.everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: $(VENV)/.everything
	mkdir -p build
	$(BIN)/pytest -m "not gpu" --benchmark-quiet --benchmark-max-time=0.3 --benchmark-min-rounds=3 --benchmark-json=build/cpu.json \
		benchmarks/scene/bench_commands.py $(addprefix benchmarks/cpu/bench_,cfar.py morphology.py estimators.py interfaces.py dask.py start.py)
	$(BIN)/python -m benchmarks.cpu.avx2 --benchmark-json=build/avx2.json
	$(BIN)/python -m benchmarks.report cpu=build/cpu.json cpu=build/avx2.json

$(BIN)/python:
	@$(PYTHON) -c '' 2>/dev/null || { echo "$(PYTHON) is missing: install it (uv python install $(PYTHON_VERSION)), or pass PYTHON=PATH" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: setup.cfg $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable '.[geo]'
	touch $@

$(VENV)/.everything: setup.cfg $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable '.[geo,dask,detector,onnx,dev]'
	touch $@ $(VENV)/.demo
