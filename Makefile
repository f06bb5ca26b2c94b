PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
PACKAGE := --editable '.[dev,deepspeed,bitsandbytes,datasets,linear-attention]'

.PHONY: install llama-cpp demo test test-full test-shard test-oldest test-newest test-transformers gpu-check lint soak bench bench-gpu bench-index bench-page bench-digests bench-audit memory-table models-table

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt $(PACKAGE)
	touch $@

# Only two programs are linked for the PATH, so that the rest of the conda prefix hides none of the machine's.
llama-cpp: .llama.cpp/programs

.llama.cpp/programs:
	micromamba create --yes --quiet --prefix $(CURDIR)/.llama.cpp/prefix --override-channels --channel conda-forge \
		'llama.cpp=9222=cpu*'
	mkdir $@
	ln -s ../prefix/bin/llama-server ../prefix/bin/llama-quantize $@

demo: install
	$(BIN)/seetune demo

# The simulated device takes over its process, so the tests for GPUs run apart from the others.
define run_tests
	$(1)/python $(PYTEST) -m '$(2) not gpu' $(3)
	$(1)/python $(PYTEST) -m '$(2) gpu' -p simulated_cuda tests/test_gpu*.py $(3)
endef

test: install
	$(call run_tests,$(BIN),not full and)

test-full: install
	$(call run_tests,$(BIN),)

# One shard of the tests that `make test` leaves out. Unless SHARD names it, each commit takes the one after its
# parent's. A shallow clone cannot count its commits, so there the commit's hash picks it.
# pytest's exit code 5 says that the shard has no test of that kind.
SHARDS := 8
COMMIT_NUMBER = $(if $(filter true,$(shell git rev-parse --is-shallow-repository)),\
	0x$(shell git rev-parse HEAD | cut -c 1-7),$(shell git rev-list --count HEAD))
SHARD ?= $(shell echo $$(($(COMMIT_NUMBER) % $(SHARDS) + 1)))
test-shard: install
	$(call run_tests,$(BIN),full and,--shard $(SHARD)/$(SHARDS) || [ $$? = 5 ])

# `make test` at the two ends of the version ranges in pyproject.toml, each in an environment of its own.
test-oldest: .ranges/oldest
	$(call run_tests,$</bin,not full and)

test-newest: .ranges/newest
	$(call run_tests,$</bin,not full and)

.ranges/oldest: RESOLUTION = lowest-direct
.ranges/newest: RESOLUTION = highest
.ranges/%: install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $@
	$(BIN)/uv pip compile --quiet --python $@ --resolution $(RESOLUTION) --no-deps --no-annotate --no-header \
		--extra deepspeed --extra bitsandbytes --extra datasets --extra linear-attention \
		pyproject.toml --output-file $@/versions.txt
	$(BIN)/uv pip install --quiet --python $@ --constraint $@/versions.txt $(PACKAGE)
	cat $@/versions.txt

# Exports, read by the transformers that llama.cpp's converter and SGLang pin. Each is laid over .venv's own.
OTHER_TRANSFORMERS := .ranges/transformers/4.57.6 .ranges/transformers/5.19.0
test-transformers: install
	for folder in $(OTHER_TRANSFORMERS); do \
		$(BIN)/uv pip install --quiet --python $(BIN)/python --target $$folder transformers==$${folder##*/} || exit; \
	done
	SEETUNE_OTHER_TRANSFORMERS='$(OTHER_TRANSFORMERS)' $(BIN)/python $(PYTEST) tests/commands/test_serving.py -k other_versions

# The GPU targets install nothing and need no network. Without .venv they run this checkout in $(PYTHON)'s environment.
GPU_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
NEEDS_GPU = $(GPU_PYTHON) -c 'import torch; assert torch.cuda.is_available(), "$@ needs a CUDA device"'
gpu-check:
	$(NEEDS_GPU)
	HF_HUB_OFFLINE=1 PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH $(GPU_PYTHON) -m pytest -m gpu tests/test_gpu*.py

bench: install
	PYTHONPATH=tests $(BIN)/python benchmarks/speed.py $(ARGS)

bench-gpu:
	$(NEEDS_GPU)
	HF_HUB_OFFLINE=1 PYTHONPATH=$(CURDIR)/src:$(CURDIR)/tests:$$PYTHONPATH $(GPU_PYTHON) benchmarks/speed.py $(ARGS)

bench-index: install
	PYTHONPATH=tests $(BIN)/python benchmarks/indexing.py

bench-page: install
	PYTHONPATH=tests $(BIN)/python benchmarks/page.py $(ARGS)

bench-digests: install
	PYTHONPATH=tests $(BIN)/python benchmarks/digests.py $(ARGS)

bench-audit: install
	$(BIN)/python benchmarks/wrong_labels.py $(ARGS)

memory-table: install
	$(BIN)/python benchmarks/memory_table.py

models-table: install
	PYTHONPATH=tests $(BIN)/python -m architectures.table
	REWRITE_MODELS_TABLE=1 $(BIN)/python $(PYTEST) tests/families/test_architectures.py -k 'not test_the_table'

soak: install
	$(BIN)/python tests/soak.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
