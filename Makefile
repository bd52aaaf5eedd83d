PYTHON ?= python3
VENV ?= .venv
DOCS_VENV ?= .venv-docs
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# Modules are compiled as they are imported, which is quicker than compiling all of torch, if that is kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-slow lint docs benchmarks gpu-report

train: $(VENV)/.installed
	$(BIN)/distembed train $(ARGS)

# Two workers of one thread each; tests that start ranks take a few processes more.
test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.support.compile_kernels
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-slow: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The API reference is read from the source, so the site's own environment needs no torch.
docs: $(DOCS_VENV)/.installed
	$(DOCS_VENV)/bin/mkdocs build --strict

benchmarks: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/host_time.py
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/host_time.py
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/two_ranks.py
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/any_model.py
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/release.py
	$(BIN)/torchrun --nproc-per-node 4 --master-addr 127.0.0.1 benchmarks/replicas.py
	for ranks in 1 2; do \
		$(BIN)/torchrun --nproc-per-node $$ranks --master-addr 127.0.0.1 benchmarks/dlrm.py || exit; \
	done
	$(BIN)/python benchmarks/checkpoint.py --incremental
	$(BIN)/python benchmarks/streaming.py
	for name in release sequences dynamic dcn overheads tiers checkpoint object_store inference serving predictor shared_embedding top_k containers reader planner planner_order; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done

gpu-report: $(VENV)/.installed
	$(INSTALL) pytest
	$(BIN)/python benchmarks/gpu_report.py $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	$(INSTALL) --no-deps torchrec
	touch $@

$(DOCS_VENV)/.installed: requirements-docs.txt
	test -x $(DOCS_VENV)/bin/pip || $(PYTHON) -m venv $(DOCS_VENV)
	$(DOCS_VENV)/bin/pip install --quiet --requirement requirements-docs.txt
	touch $@
