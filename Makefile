# `make demo` and `make test` each set up a virtual environment of their own.
# `make test VENV=.venv`, or any of its parts, uses an existing environment as it is.

PYTHON ?= python3
JOBS ?= 2
TORCH := torch==2.13.0

VENV ?= .venv-test
BIN := $(abspath $(VENV))/bin
READY := $(if $(filter .venv-test,$(VENV)),.venv-test/installed)
RUN := PATH="$(BIN):$$PATH"

CUDA_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
NATIVE := CMakeLists.txt pyproject.toml $(shell find csrc -type f)
CXX_FILES := $(shell find csrc tests/cpp $(wildcard *_kernels) -type f \
	\( -name '*.cpp' -o -name '*.h' -o -name '*.hpp' -o -name '*.cuh' -o -name '*.metal' \))
BUILD := build/check

.PHONY: test demo ruff mypy clang-format clang-tidy ctest pytest configure format clean

test: ruff mypy clang-format clang-tidy ctest pytest

demo: .venv-demo/installed
	.venv-demo/bin/python examples/classify.py

# torch goes in first, so that nothing else picks its version.
.venv-demo/installed: REQUIREMENTS = -e ".[llm$(CUDA_EXTRA)]" pillow scikit-image
.venv-test/installed: REQUIREMENTS = -e ".[dev$(CUDA_EXTRA)]"
.venv-demo/installed .venv-test/installed: $(NATIVE)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(@D)/bin/pip install --quiet $(REQUIREMENTS)
	touch $@

ruff: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

mypy: $(READY)
	$(BIN)/mypy

clang-format: $(READY)
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

configure: $(READY)
	$(RUN) cmake -S . -B $(BUILD) -G Ninja -DFUSELINE_TESTS=ON -DFUSELINE_PYTHON=ON \
		-DPython_EXECUTABLE="$(BIN)/python" \
		-Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"

clang-tidy: configure
	find csrc -name '*.cpp' | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p $(BUILD)

ctest: configure
	$(RUN) cmake --build $(BUILD) --parallel $(JOBS)
	$(RUN) ctest --test-dir $(BUILD) --output-on-failure --no-tests=error

pytest: $(READY)
	$(RUN) pytest -n $(JOBS) $(PYTEST_FLAGS)

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build .venv-demo .venv-test
