# The first of these that runs is used. Name another with: make PYTHON=/path/to/python3.12
PYTHON ?= $(shell for name in python3.11 python3.12 python3; do $$name -c '' 2>/dev/null && echo $$name && break; done)
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/pip --quiet --disable-pip-version-check

# pip would compile every module on one core, the libraries' own tests too, which is most of an install's time. A few
# libraries ship files for other versions of Python, so a failure to compile is not an error.
INSTALL = $(PIP) install --no-compile --constraint constraints.txt --editable
COMPILE = $(BIN)/python -m compileall -qq -j 0 -x '/(tests|examples)/' $(VENV)/lib ucan_dist 2>/dev/null || true

# One test process for each of two cores. Each starts Ray clusters of its own, so more need much more memory.
PYTEST = $(BIN)/pytest --numprocesses=2

# The tests start many Python processes, each of which would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test test-all lint test-gpu bench-gpu test-k8s faiss-gpu constraints

demo: $(VENV)/.installed
	$(BIN)/ucan demo

check: lint
	$(PYTEST) -m 'not ray'

test: lint
	$(PYTEST) -m 'not slow'

test-all: lint
	$(PYTEST)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU.")'
	$(BIN)/pytest

# The GPU tests and benchmarks, within ten minutes. TINY=1 tries them on a CPU, FOLDER names the scratch space, and
# BENCH_PYTHON names a Python that already has the dependencies, as on a machine with no network.
bench-gpu: $(if $(BENCH_PYTHON),,$(VENV)/.installed-dev)
	PYTHONPATH='$(CURDIR)'$${PYTHONPATH:+:$$PYTHONPATH} $(or $(BENCH_PYTHON),$(BIN)/python) benchmarks/gpu.py \
		$(if $(TINY),--tiny) $(if $(FOLDER),--folder '$(FOLDER)')

# make test-k8s KUBERAY_CRDS=kuberay/ray-operator/config/crd/bases, with these programs on PATH:
# micromamba create -p DIR -c conda-forge etcd kubernetes-server kubernetes-client kustomize openssl
test-k8s: $(VENV)/.installed-dev
	KUBERAY_CRDS='$(KUBERAY_CRDS)' $(BIN)/pytest tests/deploy/against_api_server.py tests/deploy/test_manifests.py

# The two builds install into the same folder, so one must go before the other comes.
faiss-gpu: $(VENV)/.installed
	$(PIP) uninstall --yes faiss-cpu faiss-gpu
	$(PIP) install --constraint constraints.txt faiss-gpu

constraints: $(VENV)/.installed-dev
	head -n 1 constraints.txt > constraints.new
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu//' >> constraints.new
	mv constraints.new constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	$(COMPILE)
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	$(COMPILE)
	touch $@ $(VENV)/.installed
