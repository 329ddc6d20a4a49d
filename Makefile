PYTHON ?= python3
BIN := .venv/bin
# pip byte-compiles on one core, its packages' tests included. A few of their files are for other Pythons, and fail.
PRECOMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests?/' .venv/lib tuner || true

.PHONY: install engines run test lint

install: .venv/installed

engines: .engines/stand_ins.py

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	$(PRECOMPILE)
	touch $@

# The Triton kernels and config loaders of vLLM and SGLang, for the tests. The rest of each engine gets stand-ins.
.engines/stand_ins.py: benchmarks/host_functions/sources.py benchmarks/host_functions/stand_ins.py | .venv/installed
	rm -rf .engines .venv/wheels
	$(BIN)/python -m pip download --quiet --no-deps --dest .venv/wheels --only-binary :all: --python-version 3.11 \
		--platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64 vllm==0.35.0 sglang==1.0.1
	$(BIN)/python $< .venv/wheels .engines --only vllm sglang
	rm -rf .venv/wheels

# Tunes matmul on the GPU, or else on Triton's interpreter; exports the winners; calls the kernel with them.
run: install
	$(BIN)/tuner search matmul
	$(BIN)/tuner export matmul -o configs
	TUNER_CONFIG_DIR=configs $(BIN)/python examples/call_matmul.py

test: install engines
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
