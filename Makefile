PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/lower-bounds
LLAMA_CPP := .venv/llama.cpp
LLAMA_CPP_BUILD := 9222

# Tests start many processes, each of which would otherwise compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lower-bounds test-models test-platforms llama.cpp lint gpu-check

demo: .venv/.installed
	$(BIN)/restride bench --quick

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

# The oldest releases go in front of those in .venv, whose pytest plugins may not work with them.
# The rank 64 test is left out because its comparison needs a later NumPy, and the other two because they are slow.
test-lower-bounds: $(OLDEST)/.installed
	PYTHONPATH="$(CURDIR)/$(OLDEST)" RESTRIDE_AT_LOWER_BOUNDS=1 $(BIN)/pytest --disable-plugin-autoload -p xdist -n 2 \
		-W ignore::DeprecationWarning -k "not (rank_64 or test_example_programs or any_layout_with_a_cast)" \
		tests/project tests/files tests/layout/test_drawing.py \
		tests/operations/test_arrays.py tests/operations/test_casts.py tests/cuda/test_launch.py \
		tests/embedded/test_interface.py

# Every architecture of transformers in every quantised format. `make test` has a sample.
test-models: .venv/.installed-dev
	PYTHONPATH="$(CURDIR)/tests" $(BIN)/python -m models.experiment

# Windows under Wine, ARM Linux under QEMU, and free-threaded Python. Needs micromamba, wine and qemu-aarch64.
test-platforms: | $(BIN)/pip
	$(BIN)/python tests/platforms/foreign.py

# The judge of GGUF's blocks and files, without which those tests skip. Needs micromamba.
llama.cpp: | $(BIN)/pip
	test -e $(LLAMA_CPP)/conda-meta/llama.cpp-$(LLAMA_CPP_BUILD)-cpu*.json || micromamba create --yes --quiet \
		--channel conda-forge --override-channels --prefix "$(CURDIR)/$(LLAMA_CPP)" "llama.cpp=$(LLAMA_CPP_BUILD)=cpu*"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	git ls-files -z | xargs -0 $(BIN)/codespell

# Installs nothing: PYTHON must already have the dependencies, the test tools and a torch that is built for CUDA.
gpu-check:
	$(PYTHON) tests/gpu_check

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@ .venv/.installed

$(OLDEST)/.installed: tests/project/lower_bounds.py .venv/.installed-dev
	rm -rf $(OLDEST) && mkdir $(OLDEST)
	$(BIN)/python $< > $(OLDEST)/pins.txt
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $(OLDEST) --requirement $(OLDEST)/pins.txt
	touch $@
