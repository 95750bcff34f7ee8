# `make demo` and `make test` build their own environment. Nothing outside this directory changes.
PYTHON ?= python3
VENV ?= .venv
# Further requirements for that environment, such as a particular JAX.
PINS ?=
GPU_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda13)
EXTRAS := test$(GPU_EXTRA)
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install
PYTEST = $(BIN)/python -m pytest --numprocesses auto --maxprocesses 16 --dist worksteal
SIMULATED_ARCHS := sm_90 sm_89 sm_80

.PHONY: demo test simulate simulate-all mutations certify random soak sanitize scale converge
.PHONY: lint format docs kernels kernels-all dist

demo: $(VENV)/ready
	$(BIN)/python examples/train.py $(ARGS)

# Without a GPU, the suite runs the XLA fallback, and then a selection of it runs the kernels on the simulator.
test: $(VENV)/ready
	$(PYTEST) $(ARGS)
	$(if $(GPU_EXTRA)$(JAX_FLASH_SIMULATE)$(ARGS),,$(MAKE) simulate)

simulate: export JAX_PLATFORMS = cpu
simulate: export JAX_FLASH_COVERAGE_DIR = build/coverage
simulate: $(VENV)/ready
	rm -rf $(JAX_FLASH_COVERAGE_DIR)
	set -e; for arch in $(SIMULATED_ARCHS); do JAX_FLASH_SIMULATE=$$arch $(PYTEST) @tests/selections/$$arch.txt; done
	$(BIN)/python -m build_tools.coverage $(JAX_FLASH_COVERAGE_DIR)
	$(BIN)/python -m build_tools.gpu_status

simulate-all: export JAX_PLATFORMS = cpu
simulate-all: $(VENV)/ready
	set -e; for arch in $(SIMULATED_ARCHS); do JAX_FLASH_SIMULATE=$$arch $(PYTEST) $(ARGS); done

mutations: export JAX_PLATFORMS = cpu
mutations: $(VENV)/ready
	$(BIN)/python -m build_tools.mutations $(ARGS)

certify: $(VENV)/ready
	$(PYTEST)
	$(BIN)/python -m build_tools.gpu_status --record

random:
	$(MAKE) test ARGS='tests/numerics/test_random.py --random-cases 125'

soak:
	$(MAKE) test ARGS='tests/gpu/test_stress.py --repeats 10000'

# The platform allocator gives each buffer an allocation of its own. JAX's pool would hide overruns.
TOOL ?= memcheck
SANITIZER_FLAGS = --kernel-name kns=jax_flash
# initcheck has to see what XLA's kernels write. With CUDA graphs it reports reads in the FP8 GEMM that it accepts
# without them. What else it would report is in XLA's kernels: reads of constants, and of the rows of invalid
# expert ids, which a select then discards.
ifeq ($(TOOL),initcheck)
SANITIZER_FLAGS = --check-api-memory-access no --kernel-name-exclude kns=input_scatter
SANITIZER_PYTEST_FLAGS = --invalid-cases 0
sanitize: export XLA_FLAGS = --xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer=
else ifeq ($(TOOL),racecheck)
SANITIZER_PYTEST_FLAGS = -p build_tools.racecheck
endif
sanitize: $(VENV)/ready
	XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool $(TOOL) --error-exitcode 1 \
	  --target-processes application-only --report-api-errors no $(SANITIZER_FLAGS) \
	  $(BIN)/python -m pytest $(SANITIZER_PYTEST_FLAGS) \
	  tests/gpu/test_stress.py::test_kernels_with_separate_allocations $(ARGS)

scale: $(VENV)/ready
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.memory

converge: $(VENV)/ready
	$(BIN)/python -m benchmarks.convergence

kernels: $(VENV)/ready
	$(BIN)/python -m build_tools.check_kernels $(ARGS)

kernels-all:
	$(MAKE) kernels ARGS=--all

dist:
	build_tools/check_install.sh $(PYTHON)

CXX_SOURCES = $(shell find csrc tests build_tools -name '*.cuh' -o -name '*.cc' -o -name '*.h')

lint: $(VENV)/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

docs: $(VENV)/linters
	$(BIN)/mkdocs build

format: $(VENV)/linters
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

$(VENV)/ready: pyproject.toml setup.py build_tools/extension.py $(wildcard csrc/ffi/*)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --quiet --editable '.[$(EXTRAS)]' $(PINS)
	touch $@

$(VENV)/linters: $(VENV)/ready
	$(INSTALL) --quiet --editable '.[docs,lint]'
	touch $@
