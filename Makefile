VERSION := $(shell cat .python-version)
# PYTHON=... chooses the interpreter. A pyenv shim can be on PATH and fail, so each is tried.
CANDIDATES := python$(VERSION) $(wildcard $(HOME)/.pyenv/versions/$(VERSION).*/bin/python)
PYTHON ?= $(shell for p in $(CANDIDATES); do $$p -c 'import ensurepip' 2>/dev/null && echo $$p && break; done)
PEER_PYTHON ?= .venv-peers/bin/python
DATA ?= drawn
SCENES ?=
BIN := .venv/bin
DEMO = runs/demo-$(shell basename "$(DATA)")

.PHONY: demo lint test test-all bench requirements

demo: .venv/installed
	$(BIN)/python main.py --config=configs/fast.py --config.data.source="$(DATA)" --workdir="$(DEMO)" \
		$(if $(filter drawn,$(DATA)),--config.train.epochs=10)
	$(BIN)/python eval.py --model="$(DEMO)"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q -n 2 -m "not slow"

test-all: test
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

bench: .venv/installed $(if $(filter .venv-peers/%,$(PEER_PYTHON)),.venv-peers/installed)
	@test -d "$(DATA)" || { echo "Name an unpacked GTSRB: make bench DATA=PATH" >&2; exit 1; }
	PEER_PYTHON="$(PEER_PYTHON)" $(BIN)/python benchmarks/training.py "$(DATA)"
	PEER_PYTHON="$(PEER_PYTHON)" $(BIN)/python benchmarks/prediction.py "$(DATA)"
	$(if $(SCENES),PEER_PYTHON="$(PEER_PYTHON)" $(BIN)/python benchmarks/detection.py "$(SCENES)")
	$(BIN)/python benchmarks/tables.py

requirements:
	uv pip compile pyproject.toml --universal --python-version $(VERSION) --upgrade --extra dev --extra onnx --extra slurm \
		--no-annotate --no-header --quiet --output-file requirements.txt

.venv/installed: requirements.txt pyproject.toml .python-version
	@test -n "$(PYTHON)" || { echo "Python $(VERSION) is needed: make PYTHON=PATH" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	$(BIN)/python -m compileall -q tsr_jax
	touch $@

.venv-peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv --clear .venv-peers
	.venv-peers/bin/pip install --quiet -r $<
	touch $@
