PYTHON ?= python3
BIN := .venv/bin
unexport PYTHONDONTWRITEBYTECODE  # else each of the tests' processes would compile the package anew
FOLDER ?= runs/gpu-check
SIMULATED := SIMULATED_GPUS=2 PYTHONPATH=$(CURDIR):$(CURDIR)/tests/support/simulated_gpu/autoload

.PHONY: setup demo test-quick test test-slow test-device test-cluster test-ecosystem lint docs bench gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/lockstep run gpt train.exact=true data.micro_batch_size=8 --processes 2 $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow and not cluster and not ecosystem' $(ARGS)

test-slow: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow $(ARGS)

test-device: setup
	$(SIMULATED) $(BIN)/pytest --numprocesses 2 --dist loadfile tests/gpu $(ARGS)

test-cluster: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m cluster $(ARGS)

test-ecosystem: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[ecosystem]'
	$(BIN)/pytest -m ecosystem tests/ecosystem $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python -m runner.config.write_docs docs

bench: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks.gpu_check $(FOLDER) $(ARGS)
