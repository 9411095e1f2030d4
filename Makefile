PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# transformers needs tokenizers 0.23, so 1.x is kept beside it for a second run of the tests that it affects.
TOKENIZERS_1 := $(VENV)/tokenizers-1

.PHONY: demo test lint

demo: $(VENV)/.base
	$(BIN)/python tools/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --dist loadgroup
	PYTHONPATH=$(abspath $(TOKENIZERS_1)) $(BIN)/python -m pytest -n 2 tests/test_tokenizer*.py tests/test_stored.py tests/test_released.py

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
