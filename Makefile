PYTHON ?= python3
JOBS ?= 3
BIN := .venv/bin
# The package index that PyTorch alone comes from, for a build other than PyPI's.
TORCH_INDEX ?=
LINUX_WITHOUT_GPU := $(shell [ "$$(uname -s)" = Linux ] && ! command -v nvidia-smi >/dev/null && echo yes)

.PHONY: install demo test lint bundle offline-trial images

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
# Without bytecode on disk, each of the tests' hundreds of processes would compile the source again.
test: install
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# One file that installs wardround with no network, on machines like this one and with the same version of Python.
bundle:
	rm -rf dist/wheels dist/tools
	$(PYTHON) -m venv dist/tools
ifneq ($(TORCH_INDEX),)
	dist/tools/bin/pip download --constraint constraints.txt --no-deps --index-url $(TORCH_INDEX) --dest dist/wheels torch
endif
	dist/tools/bin/pip wheel --constraint constraints.txt --find-links dist/wheels --wheel-dir dist/wheels pip '.[postgres]'
	PYTHON=$(PYTHON) sh deploy/bundle/pack.sh dist/wheels dist
	rm -r dist/wheels dist/tools

# These two need root, and take minutes.
offline-trial: install bundle
	CI=true $(BIN)/pytest tests/deploy/trial_offline.py

images: install
	BASE=$(BASE) TORCH_INDEX=$(TORCH_INDEX) sh deploy/images.sh
	CI=true $(BIN)/pytest tests/deploy/trial_images.py
