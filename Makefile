PYTHON ?= python3
BIN := .venv/bin
TW := $(BIN)/tilewright

# Three layers of a transformer encoder at 128 tokens, and a decoder's projection at 16.
DEMO := matmul:128x768x768 matmul:128x3072x768:const:bias:relu matmul:128x128x64:batch=12:tb matmul:16x1536x384:const:bias

# Some machines pin OpenBLAS to slow kernels through these variables.
FAIR := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE

.PHONY: demo test lint benchmarks

demo: .venv/.installed
	$(TW) tune $(DEMO) --time 50s --db out/demo.db
	$(FAIR) $(TW) bench $(DEMO) --db out/demo.db --plot out/demo.png

test: .venv/.dev
	$(BIN)/pytest -n 2

# mypy cannot follow the root folders' mapping to one package, so it reads them through links.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/tilewright
	ln -s $(abspath $(wildcard api/*.py) $(filter-out api/,$(dir $(wildcard */__init__.py)))) build/typed/tilewright
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p tilewright

benchmarks: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[mkl]'
	$(FAIR) sh benchmarks/against_blas.sh $(TW) out/benchmarks

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
