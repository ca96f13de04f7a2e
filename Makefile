# Each target sets up what it needs. Another torch: make test TORCH=2.10.0
TORCH ?= 2.13.0
PYTHON ?= python3
# For the stack that shows a newer Python. uv fetches it if it is missing.
NEW_PYTHON ?= 3.13
# How many tests run at once. Many mostly wait, so one more than the cores is fastest.
WORKERS ?= 3

VENV := .venv-$(TORCH)
BIN := $(VENV)/bin
TOOLS := .tools/bin
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal
NOX = PATH="$(CURDIR)/$(TOOLS):$$PATH" nox $(WHICH)
# torch 2.1 and 2.2 were built against numpy 1.
NUMPY := $(if $(filter 2.1.% 2.2.%,$(TORCH)),'numpy<2')
LINTERS := 'ruff>=0.14' 'mypy>=1.18'

# Where writing bytecode is turned off, every rank would compile its modules again.
export PYTHONDONTWRITEBYTECODE :=

# Those of tests/support/stacks.py. The longest comes first, for make -j.
STACKS := 2.16 2.9 2.1 2.8 2.6 2.10 2.13
# The stacks that make test-nccl runs: the oldest, the newest, and one whose meshes are split.
NCCL_STACKS ?= 2.16 2.10 2.1

.PHONY: demo test test-slow test-nccl lint stacks install-stacks benchmark clean

demo: $(VENV)/ready
	@$(BIN)/python examples/demo.py

test: $(VENV)/ready
	$(PYTEST) -m 'not slow and not nccl' $(ARGS)

test-slow: $(VENV)/ready
	$(PYTEST) -m 'slow and not nccl' $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

stacks: $(addprefix stack-,$(STACKS))

# torch's real ProcessGroupNCCL, over the mock of CUDA and NCCL in tests/fakecuda.
test-nccl: $(addprefix nccl-,$(NCCL_STACKS))

install-stacks: $(addprefix install-,$(STACKS))

stack-%: install-%
	$(NOX) --session 'tests(v$(subst .,_,$*))' --no-install -- -rf $(ARGS)

nccl-%: install-%
	$(NOX) --session 'nccl(v$(subst .,_,$*))' -- -rf $(ARGS)

stack-2.6 install-2.6: WHICH := --force-python '$(NEW_PYTHON)'
$(addprefix install-,$(STACKS)): install-%: .tools/ready
	$(NOX) --session 'tests(v$(subst .,_,$*))' --install-only

benchmark: .tools/ready
	$(NOX) --session benchmark -- $(ARGS)

clean:
	rm -rf .venv-* .tools .nox

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile 'torch==$(TORCH)' $(NUMPY) $(LINTERS) --editable '.[test]'
	touch $@

.tools/ready:
	$(PYTHON) -m venv .tools
	$(TOOLS)/python -m pip install --quiet nox uv
	touch $@
