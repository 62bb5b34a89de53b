PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu-check

demo: .venv/.installed
	$(BIN)/restride bench --quick

test: .venv/.installed-dev
	$(BIN)/pytest -n 2

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	git ls-files -z | xargs -0 $(BIN)/codespell

# Installs nothing: PYTHON must already have the dependencies, the test tools and a torch that is built for CUDA.
gpu-check: export PYTHONPATH := src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('gpu-check needs a GPU, and torch for CUDA')"
	$(PYTHON) -m pytest tests/cuda -m hardware
	$(PYTHON) -m restride bench --device cuda --quick

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/.installed
