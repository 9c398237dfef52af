PYTHON ?= python3
JOBS ?= 3
BIN := .venv/bin
# The package index that PyTorch alone comes from, for a build other than PyPI's.
TORCH_INDEX ?=
LINUX_WITHOUT_GPU := $(shell [ "$$(uname -s)" = Linux ] && ! command -v nvidia-smi >/dev/null && echo yes)

.PHONY: install demo test lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "wardround needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
ifneq ($(TORCH_INDEX),)
	$(BIN)/python -m pip install --constraint constraints.txt --no-deps --index-url $(TORCH_INDEX) torch
else ifneq ($(LINUX_WITHOUT_GPU),)
	@echo "This machine has no NVIDIA GPU, but PyPI's PyTorch for Linux downloads about 3 GB of CUDA libraries."
	@echo "For the much smaller CPU build, press Ctrl-C and run:"
	@echo "    make $(MAKECMDGOALS) TORCH_INDEX=https://download.pytorch.org/whl/cpu"
endif
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	@$(BIN)/wardround demo $(ARGS)

# By file, since a file's tests share their processes, and in order, which starts the longest files early.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
