PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# transformers needs tokenizers 0.23, so 1.x is kept beside it for a second run of the tests that it affects.
TOKENIZERS_1 := $(VENV)/tokenizers-1

AZURITE := $(VENV)/node_modules/.bin/azurite-blob

.PHONY: demo test test-lowest lint

demo: $(VENV)/.base
	$(BIN)/python tools/demo.py

test: $(VENV)/.test $(AZURITE)
	$(BIN)/python -m pytest -n 2 -rs --dist loadgroup
	PYTHONPATH=$(abspath $(TOKENIZERS_1)) $(BIN)/python -m pytest -n 2 tests/test_tokenizer*.py tests/test_stored.py tests/test_released.py

# The main job, forked workers and HTTP, with every direct dependency at its lower bound.
test-lowest:
	$(PYTHON) -m venv $(VENV)-lowest
	$(PYTHON) tools/lowest.py http parquet hdf5 > $(VENV)-lowest/lowest.txt
	$(VENV)-lowest/bin/python -m pip install --quiet -r $(VENV)-lowest/lowest.txt pytest hypothesis --editable .
	$(VENV)-lowest/bin/python -m pytest tests/test_http.py tests/test_released.py

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[test]'
	$(INSTALL) --no-deps --upgrade --target $(TOKENIZERS_1) 'tokenizers>=1'
	touch $@

$(AZURITE): | $(BIN)/python
	if command -v npm >/dev/null; then npm install --silent --no-audit --no-fund --prefix $(VENV) azurite@3.35; \
	else echo "There is no Node.js, so the Azure tests will be skipped."; fi
