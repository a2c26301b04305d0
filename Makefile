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

# These need few processes, and cover the loop, the config and the checkpoints' files.
QUICK := $(addprefix tests/, optim datasets test_structure.py \
    config/test_compare.py config/test_layers.py config/test_problems.py config/test_targets.py config/test_write_docs.py \
    data/test_fetch.py data/test_loader.py data/test_epochs.py \
    tasks/test_outputs.py tasks/test_ready_made.py tasks/test_scores.py tasks/test_targets.py \
    checkpoint/test_format.py checkpoint/test_migrate.py checkpoint/test_store.py checkpoint/test_values.py \
    trainer/test_events.py trainer/test_plain_torch.py trainer/test_step.py trainer/test_trainer.py)

test-quick: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow' $(QUICK) $(ARGS)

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
