# The release in .python-version, which has builds of every extra, or else the default one.
PYTHON ?= $(shell python$$(cat .python-version) -c "import sys; print(sys.executable)" 2>/dev/null || echo python3)
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install

# A process for each core, with one thread each: the tests' tensors are too small to share out.
ON_ALL_CORES := --numprocesses auto --maxprocesses 8
# CUDA is hidden, because some tests compare results exactly. `make gpu` has its tests.
ONE_THREAD := OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=

.PHONY: demo test lint docs wheel sweep gpu

demo: .venv/.ready
	$(BIN)/depara rank-models

test: .venv/.ready
	$(ONE_THREAD) $(BIN)/pytest $(ON_ALL_CORES)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Builds the manual into site/. A broken link, or a page that the index lacks, is an error.
docs: .venv/.ready
	$(BIN)/mkdocs build --strict

# Builds the wheel from the sdist, and runs it from outside the checkout.
wheel: .venv/.ready
	rm -rf dist
	$(BIN)/python -m build --outdir dist >/dev/null
	$(BIN)/pip install --quiet --no-deps --target dist/site dist/*.whl
	test -z "$$(ls dist/site | grep -v -e '^depara' -e '^bin$$')"
	cd dist/site && ls depara/py.typed depara_cli/py.typed depara_probes/py.typed depara/reports/schema.json
	cd dist/site && ../../$(BIN)/python -m depara_cli \
		rank-models resnet18,size=64 --target efficientnet_b0,size=64 --images 24 --html ../report.html

sweep: .venv/.ready
	$(ONE_THREAD) $(BIN)/pytest $(ON_ALL_CORES) -m sweep

gpu: .venv/.ready
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.speed --device cuda --random-weights

.venv/.ready: pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(INSTALL) --quiet --editable '.[dev]'
	touch $@
