# `make demo` and `make test` each set up a virtual environment of their own.
# `make test VENV=.venv`, or any of its parts, uses an existing environment as it is.

PYTHON ?= python3
JOBS ?= 2
TORCH := torch==2.13.0

VENV ?= .venv-test
BIN := $(abspath $(VENV))/bin
TOOLS := $(if $(filter .venv-test,$(VENV)),.venv-test/tools)
READY := $(if $(TOOLS),.venv-test/installed)
RUN := PATH="$(BIN):$$PATH"

# Python compiles the few modules that it imports, once, where pip would compile them all.
INSTALL := install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

CUDA_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
NATIVE := CMakeLists.txt pyproject.toml $(shell find csrc -type f)
CXX_FILES := $(shell find csrc tests/cpp tests/cuda examples benchmarks $(wildcard *_kernels) -type f \
	\( -name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.hpp' \
	-o -name '*.cuh' -o -name '*.metal' \))
BUILD := build/check

# Where it can, the test environment runs Metal on the emulator in tests/metal.
ifeq ($(shell uname -sm),Linux x86_64)
EMULATE_METAL := -C cmake.define.FUSELINE_METAL=emulated
endif
NATIVE += $(wildcard cmake/*) $(wildcard $(addprefix tests/metal/runtime/*.,cpp h cmake))
CXX_FILES += $(wildcard $(addprefix tests/metal/,*/*.h */*.cpp msl/*/*.h msl/*/*.cpp))

# Two ctests hold our declarations of NVIDIA's entry points against NVIDIA's own headers.
# The `dev` extra has the driver's and NVRTC's, and these wheels the rest. All are for Linux only.
NVIDIA_WHEELS := nvidia-cuda-crt==13.0.88 nvidia-cuda-cccl==13.0.85 \
	nvidia-cudnn-jit-cu13==9.27.0.42 nvidia-cublas==13.1.0.3
NVIDIA_HEADERS := $(if $(filter Linux,$(shell uname)),build/nvidia/include)
SITE_PACKAGES = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('platlib'))")
NVIDIA_INCLUDE_PATH = $(SITE_PACKAGES)/nvidia/cu13/include:$(abspath $(NVIDIA_HEADERS))
CONFIGURE = $(BIN)/cmake -S . -G Ninja -DCMAKE_MAKE_PROGRAM="$(BIN)/ninja" -DFUSELINE_TESTS=ON \
	$(if $(NVIDIA_HEADERS),-DFUSELINE_NVIDIA_INCLUDE_PATH="$(NVIDIA_INCLUDE_PATH)")

.PHONY: test test-all demo ruff mypy layers clang-format clang-tidy ctest pytest configure format \
	clean sanitize-host sanitize fuzz emulate-cuda soak test-ray

# pytest comes first because it takes longest. The other parts run while it waits for the install.
test:
	$(MAKE) --no-print-directory --jobs $(JOBS) pytest ruff clang-format clang-tidy ctest \
		sanitize-host mypy layers

test-all:
	$(MAKE) --no-print-directory test MARKERS=

demo: .venv-demo/installed
	.venv-demo/bin/python examples/classify.py

# torch goes in first, so that nothing else picks its version. Where the system has no cmake or
# ninja, pip fetches them for its own build, and the `dev` extra brings them for `configure`.
.venv-demo/installed: REQUIREMENTS = -e ".[llm$(CUDA_EXTRA)]" pillow scikit-image
.venv-test/installed: REQUIREMENTS = -e ".[dev$(CUDA_EXTRA)]" $(EMULATE_METAL)
.venv-demo/installed: .venv-demo/pyvenv.cfg
.venv-test/installed: .venv-test/tools
.venv-demo/installed .venv-test/installed: $(NATIVE)
	$(@D)/bin/pip $(INSTALL) $(TORCH)
	$(@D)/bin/pip $(INSTALL) $(REQUIREMENTS)
	touch $@

# The `dev` extra alone, which is all that the checks of C++ need.
.venv-test/tools: pyproject.toml .venv-test/pyvenv.cfg
	$(BIN)/python -c "import tomllib; project = tomllib.load(open('$<', 'rb'))['project']; \
		print(*project['optional-dependencies']['dev'], sep='\n')" > $@.txt
	$(BIN)/pip $(INSTALL) --requirement $@.txt
	touch $@

.venv-demo/pyvenv.cfg .venv-test/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

build/nvidia/include: Makefile | $(if $(TOOLS),.venv-test/pyvenv.cfg)
	rm -rf $(@D)
	$(BIN)/pip $(INSTALL) --no-deps --target $(@D)/wheels $(NVIDIA_WHEELS)
	mkdir $(@D)/headers
	cp -R $(@D)/wheels/nvidia/*/include/* $(@D)/headers
	rm -rf $(@D)/wheels
	mv $(@D)/headers $@

ruff: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

mypy: $(READY)
	$(BIN)/mypy

layers: $(READY)
	PYTHONPATH=python $(BIN)/lint-imports --no-cache

clang-format: $(TOOLS)
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

configure: $(TOOLS) $(NVIDIA_HEADERS)
	$(CONFIGURE) -B $(BUILD) -DFUSELINE_PYTHON=ON -DPython_EXECUTABLE="$(BIN)/python" \
		-Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"

# It reads the translation units that CMake builds. The checks for unused aliases and using
# declarations skip included files, so each file that has one is also read by itself.
clang-tidy: configure
	sed -nE 's,^ *"file": "(.*/(csrc|Unity)/.*)".*,\1,p' $(BUILD)/compile_commands.json \
		| xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p $(BUILD)
	grep -rlE --include '*.cpp' '^ *(using [^ ]*;|namespace [^ ]* =)' csrc \
		| xargs -I {} $(BIN)/clang-tidy --quiet --checks '-*,misc-unused-*' {} -- \
		-std=c++20 -Icsrc -Icsrc/include $$($(BIN)/python -m pybind11 --includes)

# ctest lets a test skip. The last line does not, where the headers should be there.
ctest: configure
	$(BIN)/cmake --build $(BUILD) --parallel $(JOBS)
	$(BIN)/ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	$(if $(NVIDIA_HEADERS),$(BUILD)/cuda_api_driver && $(BUILD)/cuda_api_libraries)

# Builds and runs C++ tests under sanitizers: a folder, the sanitizers, and the tests, if not all.
define sanitized
	$(CONFIGURE) -B build/$1 -DFUSELINE_SANITIZE=$2
	$(BIN)/cmake --build build/$1 --parallel $(JOBS) $(if $3,--target $3)
	$(BIN)/ctest --test-dir build/$1 --parallel $(JOBS) --output-on-failure --no-tests=error \
		$(if $3,--tests-regex '$(subst $() ,|,$3)')
endef
ADDRESS := address,undefined

sanitize-host: $(TOOLS)
	$(call sanitized,address,$(ADDRESS),host_c host_calls host_process host_requests generator_test fuzz)

sanitize: $(TOOLS) $(NVIDIA_HEADERS)
	$(call sanitized,address,$(ADDRESS))
	$(call sanitized,thread,thread)

# libFuzzer comes with Clang, which must be version 16 or later.
CLANG ?= clang++
FUZZ_RUNS ?= 1000000
fuzz: $(TOOLS)
	$(CONFIGURE) -B build/fuzz -DFUSELINE_SANITIZE=fuzzer-no-link,$(ADDRESS) \
		-DCMAKE_CXX_COMPILER=$(CLANG) -DCMAKE_CXX_FLAGS=-O1
	$(BIN)/cmake --build build/fuzz --parallel $(JOBS) --target fuzz
	mkdir -p build/fuzz/corpus
	cd build/fuzz && ./fuzz -runs=$(FUZZ_RUNS) -max_len=2048 -timeout=10 corpus ../../tests/cpp/fuzz/seeds

MARKERS ?= not exhaustive
pytest: $(READY)
	$(RUN) pytest -n $(JOBS) --dist loadgroup -m "$(MARKERS)" $(PYTEST_FLAGS)

# Every test that needs an NVIDIA GPU, on the emulator in tests/cuda. `make test` runs a slice.
CUDA_ARCH ?= sm_90
emulate-cuda: $(READY)
	$(RUN) pytest -n $(JOBS) --dist loadgroup --emulate-cuda --emulated-arch $(CUDA_ARCH) $(PYTEST_FLAGS)

soak: $(READY)
	$(RUN) pytest -s tests/serve/test_soak.py

# Ray is large, so only this installs it.
test-ray: $(READY)
	$(BIN)/pip $(INSTALL) $(TORCH) "ray[serve]==2.61.*"
	$(RUN) pytest tests/serve/replicas.py

format: $(TOOLS)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build .venv-demo .venv-test
