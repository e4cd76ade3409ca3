PYTHON ?= python3
BIN := .venv/bin
TW := $(BIN)/tilewright

# Three layers of a transformer encoder at 128 tokens, and a product with only 8 rows.
DEMO := matmul:128x768x768 matmul:128x3072x768:const:bias:gelu matmul:128x128x64:batch=12:tb matmul:8x1536x384

# Some machines pin OpenBLAS to slow kernels through these variables.
FAIR := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE

LOWEST := out/lowest
RESULTS := out/benchmarks
MODELS := out/models
LENGTHS := $(MODELS)/minilm.onnx --shape input_ids=1x1..512 --folder $(MODELS)
BUDGET := --tolerance 0.05 --threads 2 --db $(MODELS)/budget.db
STUDIES := $(BIN)/python -m tilewright.experiments.studies
SURVEY := $(BIN)/python -m tilewright.experiments.survey
# Each workload of the prior draws its threads and its target from these. Add --target x86_64-v3 on a newer machine.
DRAWS ?= --threads 1 --threads 1 --threads 1 --threads 2 --target host

# Tests start many interpreters, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-thorough test-lowest lint benchmarks benchmarks-models benchmarks-quick soak studies prior gpu-kit gpu-check

demo: .venv/.onednn
	$(TW) tune $(DEMO) --trials 24 --db out/demo.db
	$(FAIR) $(TW) bench $(DEMO) --db out/demo.db --rounds 9 --plot out/demo.png
	$(FAIR) $(BIN)/python examples/network.py out/demo.db

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not thorough"

test-thorough: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m thorough

# All tests, in an environment of its own, with each dependency at the lowest version that pyproject.toml allows.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tilewright
	$(BIN)/lint-imports

# A stopped run resumes. SEARCH=1 tunes anew; delete out/benchmarks first, or its trials count.
# SCALE=0.25 tunes for a quarter as long. An active conda environment's oneDNN is used if it is newer than pip's.
benchmarks: .venv/.peers
	$(FAIR) $(BIN)/python benchmarks/run.py $(if $(SEARCH),--search) $(if $(SCALE),--scale $(SCALE))
	$(FAIR) $(BIN)/python benchmarks/limits.py $(RESULTS)/tuning.db suite:paper suite:skinny suite:odd benchmarks/products.txt benchmarks/layers.txt
	$(FAIR) $(BIN)/python benchmarks/narrow_types.py $(RESULTS)/tuning.db
	$(FAIR) $(BIN)/python benchmarks/frameworks.py $(RESULTS)/tuning.db
	$(BIN)/python benchmarks/compiling.py $(RESULTS)/minilm.onnx $(RESULTS)/tuning.db
	$(BIN)/python benchmarks/cluster.py
	$(FAIR) $(BIN)/python benchmarks/overheads.py
	$(FAIR) $(BIN)/python benchmarks/unchanged.py
	$(BIN)/python benchmarks/campaigns.py seeds
	$(if $(SEARCH),$(TW) db export --db $(RESULTS)/tuning.db -o benchmarks/winners.jsonl)
	cp $(RESULTS)/paper-1.png docs/paper.png
	$(BIN)/python benchmarks/overview.py
	rm $(RESULTS)/*.json

# A stopped run resumes.
benchmarks-models: .venv/.peers
	$(BIN)/pip install --quiet --no-compile gguf numba
	$(BIN)/python benchmarks/networks.py $(MODELS) minilm resnet50 mobilenet_v2 distilgpt2
	$(BIN)/python benchmarks/samples.py $(MODELS)
	$(FAIR) $(BIN)/python benchmarks/quantised.py $(MODELS)
	$(FAIR) $(BIN)/python benchmarks/narrow_weights.py $(MODELS)/narrow_weights.json
	$(FAIR) $(BIN)/python benchmarks/lengths.py $(LENGTHS)
	$(FAIR) $(BIN)/python benchmarks/saved_models.py $(LENGTHS)
	$(FAIR) $(BIN)/python benchmarks/generation.py $(MODELS)
	$(FAIR) $(BIN)/python benchmarks/everyday.py $(MODELS)
	$(TW) tune $(MODELS)/resnet50.onnx --samples $(MODELS)/resnet50.samples/calibration*.npz --time 10m $(BUDGET)
	$(TW) tune $(MODELS)/minilm.onnx --samples $(MODELS)/minilm.samples/calibration*.npz --time 3m $(BUDGET)
	$(FAIR) $(BIN)/python benchmarks/quantised.py $(MODELS) resnet50 minilm --front --threads 2 --db $(MODELS)/budget.db

benchmarks-quick: .venv/.peers
	rm -f $(RESULTS)/*.json
	$(FAIR) $(BIN)/python benchmarks/run.py quick

soak: .venv/.installed
	$(BIN)/python benchmarks/campaigns.py soak

# See "Checking it on a GPU" in docs/gpus.md. GPU is a target, by default the newest that the machine runs.
KIT := .gpu-kit
GPU_PYTHON ?= 3.12
GPU_TIME ?= 9m
OUT ?= out/gpu
GPU_CHECK = -m tilewright.cli.gpu_check "$(OUT)" --time $(GPU_TIME) $(if $(GPU),--target $(GPU))

gpu-kit:
	$(PYTHON) benchmarks/gpu_kit.py $(KIT) --python-version $(GPU_PYTHON)

# With a kit, the check needs no network: it runs on the machine's own Python, with the kit's packages ahead of its own.
ifneq ($(wildcard $(KIT)/*.whl),)
gpu-check:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target build/gpu-kit $(KIT)/*.whl
	PYTHONPATH="$(CURDIR)/build/gpu-kit:$$PYTHONPATH" $(PYTHON) $(GPU_CHECK)
else
gpu-check: .venv/.installed
	$(BIN)/pip install --quiet --no-compile --editable '.[cuda]' nvidia-cublas
	$(BIN)/python $(GPU_CHECK)
endif

studies: .venv/.installed
	$(STUDIES) live out/study benchmarks/cost_model.txt
	cp out/study/live.png docs/search.png
	$(STUDIES) replay out/study/random.db out/study/replay.png --seeds 5 --trials 64
	$(TW) db merge out/study/guided.db out/study/guided-no-prior.db out/study/tpe.db out/study/random.db --db out/study/all.db
	$(TW) model --db out/study/all.db --plot out/study/model.png
	$(BIN)/python benchmarks/search_share.py out/study/all.db

prior: .venv/.installed
	$(SURVEY) compile out/prior --minutes 40 --seed 3 $(DRAWS)
	$(SURVEY) measure out/prior --minutes 40
	$(SURVEY) fit out/prior

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

# Where oneDNN has no wheel, the demo goes on without it.
.venv/.onednn: .venv/.installed
	$(BIN)/pip install --quiet --no-compile --editable '.[onednn]' && touch $@ || echo "oneDNN is left out"

.venv/.dev: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch .venv/.installed .venv/.onednn $@

# Asked for by its version, PyTorch may come as the small build for CPUs.
# OpenVINO's only dependency besides NumPy is its telemetry, which is left out.
.venv/.peers: .venv/.dev
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 transformers
	$(BIN)/pip install --quiet --no-compile --editable '.[mkl,aocl]'
	$(BIN)/pip install --quiet --no-compile --no-deps openvino
	touch $@

$(LOWEST)/.installed: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) .ci/lowest.py >$(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --no-compile --constraint $(LOWEST)/constraints.txt --editable '.[dev,torch,aocl]' transformers
	touch $@
