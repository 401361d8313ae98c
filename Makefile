# Each target sets up what it needs, in a virtual environment of its own.
#
#   make demo [FILE=mine.txt]   the six core ops on real text, on NumPy, torch and TensorFlow; then a whole model
#   make test [ARGS="-k pack"]  the test suite, but for its slowest checks
#   make test-slow              those: compilers, exports, trainers, installs
#   make test-oldest            the eager tests on the oldest frameworks that rfx supports
#   make test-newest [PARTS=triton]   tests on the newest Python, NumPy, JAX and torch that install, or on Triton
#   make test-platforms [PLATFORMS="arm windows"]   the kernels' tests on other platforms (from x86-64 Linux)
#   make test-gpu               the tests that need a GPU, with a CUDA build of torch
#   make bench [ARGS=--help]    the benchmarks
#   make bench-gpu [CELLS=models-gpu]   those for a GPU
#   make docs                   the manual as a web site, in site/
#   make lint                   ruff and mypy
#   make sanitize               the kernels' tests under AddressSanitizer and UBSan (Linux, gcc)

PYTHON ?= python3
PLATFORMS ?= iso-c clang free-threaded arm windows
PARTS ?= jax torch
CELLS ?= gpu
VENV := .venv
PY := $(VENV)/bin/python
QUIETLY := bash .ci/quietly
INSTALL := $(PY) -m pip install --disable-pip-version-check
PYTEST := $(PY) -m pytest -n 2 --dist loadfile
KERNELS := rfx/_engines/_kernels.abi3.so

# The shell reads the path from the environment, so it may hold spaces, quotes and dollar signs.
export DEMO_FILE := $(value FILE)

.PHONY: demo test test-slow test-oldest test-newest test-platforms test-gpu bench bench-gpu docs lint sanitize
.NOTPARALLEL:

demo: $(KERNELS)
	@$(PY) examples/demo.py $${DEMO_FILE:+-- "$$DEMO_FILE"}

test: $(KERNELS) $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(KERNELS) $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

test-oldest:
	@bash .ci/oldest $(PYTHON) $(ARGS)

test-newest:
	@set -e; for part in $(PARTS); do echo "== $$part"; bash .ci/newest $(PYTHON) $$part $(ARGS); done

test-platforms: $(KERNELS) $(VENV)/.dev
	@set -e; for platform in $(PLATFORMS); do echo "== $$platform"; bash .ci/platform $(PY) $$platform $(ARGS); done

test-gpu:
	@bash .ci/gpu $(PYTHON) test $(ARGS)

bench-gpu:
	@bash .ci/gpu $(PYTHON) bench '$(CELLS)' $(ARGS)

bench: $(KERNELS) $(VENV)/.bench
	$(PY) -m benchmarks $(ARGS)

docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(PY) -m mkdocs build --strict

lint: $(KERNELS) $(VENV)/.dev
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy

sanitize: $(KERNELS) $(VENV)/.dev
	bash .ci/sanitize $(PY)

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "rfx needs Python 3.11 or later. Name one, as in: make PYTHON=python3.11 $(MAKECMDGOALS)" >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.frameworks: requirements-dev.txt $(VENV)/.created
	@grep -E '^(numpy|torch|tensorflow|tensorflow-cpu)==' $< > $(VENV)/frameworks.txt
	@$(QUIETLY) "Installing NumPy, torch and TensorFlow into $(VENV)" $(INSTALL) -r $(VENV)/frameworks.txt -c $<
	@touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.frameworks
	@$(QUIETLY) "Installing what the tests need" $(INSTALL) -r $<
	@touch $@

# The site is built from the source text, so it needs neither the frameworks nor the kernels.
$(VENV)/.docs: requirements-dev.txt $(VENV)/.created
	@grep -E '^(mkdocs[a-z-]*|ruff)==' $< > $(VENV)/docs.txt
	@$(QUIETLY) "Installing MkDocs" $(INSTALL) -r $(VENV)/docs.txt
	@touch $@

$(VENV)/.bench: setup.cfg $(VENV)/.frameworks
	@$(QUIETLY) "Installing what the benchmarks need" $(INSTALL) -e '.[bench]' -c requirements-dev.txt
	@touch $@

# The install succeeds even if the kernels do not compile, so an old build must not be left to stand in for them.
$(KERNELS): $(wildcard rfx/_engines/native/csrc/* rfx/_core/*.c) setup.py setup.cfg $(VENV)/.frameworks
	@rm -f rfx/*/*.so
	@$(QUIETLY) "Building rfx" $(INSTALL) --no-deps -e .
	@test -f $@ || echo "The C kernels did not build, so rfx runs the portable way. To see why: $(INSTALL) -v -e ." >&2
