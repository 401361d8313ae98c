# Each target sets up what it needs, in a virtual environment of its own.
#
#   make demo [FILE=mine.txt]   the six core ops on real text, on three backends
#   make test [ARGS="-k pack"]  the test suite
#   make bench [ARGS=--help]    the benchmarks
#   make lint                   ruff and mypy
#   make sanitize               the kernels' tests under AddressSanitizer and UBSan (Linux, gcc)

PYTHON ?= python3
VENV := .venv
PY := $(VENV)/bin/python
INSTALL := $(PY) -m pip install --disable-pip-version-check
KERNELS := rfx/_engines/_kernels.abi3.so

# The shell reads the path from the environment, so it may hold spaces, quotes and dollar signs.
export DEMO_FILE := $(value FILE)

.PHONY: demo test bench lint sanitize
.NOTPARALLEL:

demo: $(KERNELS)
	@$(PY) examples/demo.py $${DEMO_FILE:+-- "$$DEMO_FILE"}

test: $(KERNELS) $(VENV)/.dev
	$(PY) -m pytest -n 2 --dist loadfile $(ARGS)

bench: $(KERNELS) $(VENV)/.bench
	$(PY) -m benchmarks $(ARGS)

lint: $(KERNELS) $(VENV)/.dev
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy

sanitize: $(KERNELS) $(VENV)/.dev
	bash .ci/sanitize $(PY)

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "rfx needs Python 3.11 or later. Name one, as in: make PYTHON=python3.11 $(MAKECMDGOALS)" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.frameworks: requirements-dev.txt $(VENV)/.created
	grep -E '^(numpy|torch|tensorflow|tensorflow-cpu)==' $< > $(VENV)/frameworks.txt
	$(INSTALL) -r $(VENV)/frameworks.txt -c $<
	@touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.frameworks
	$(INSTALL) -r $<
	@touch $@

$(VENV)/.bench: setup.cfg $(VENV)/.frameworks
	$(INSTALL) -e '.[bench]' -c requirements-dev.txt
	@touch $@

# The install succeeds even if the kernels do not compile, so an old build must not be left to stand in for them.
$(KERNELS): $(wildcard rfx/_engines/csrc/* rfx/_core/*.c) setup.py setup.cfg $(VENV)/.frameworks
	rm -f rfx/*/*.so
	$(INSTALL) --no-deps -e .
	@test -f $@ || echo "The C kernels did not build, so rfx runs the portable way. To see why: $(INSTALL) -v -e ." >&2
