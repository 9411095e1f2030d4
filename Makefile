# The Python that .python-version names, else python3. It is asked from /, where pyenv does not see that file.
WHICH := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell python$(shell cat .python-version) $(WHICH) 2>/dev/null || (cd / && python3 $(WHICH)))
VENV ?= .venv
BIN := $(VENV)/bin
# Only the modules that are imported get compiled, at their first use, which saves most of a minute.
INSTALL ?= $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# transformers needs tokenizers 0.23, so 1.x is kept beside it for a second run of the tests that it affects.
TOKENIZERS_1 := $(VENV)/tokenizers-1
WITH_TOKENIZERS_1 := PYTHONPATH=$(abspath $(TOKENIZERS_1))
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadgroup
SWEEP := tests/test_tokenizer_parity.py::test_every_code_point --note-sweeps

.PHONY: demo test test-main test-tokenizers-1 lint sweep

demo: $(VENV)/.base
	$(BIN)/python tools/demo.py

test: test-main test-tokenizers-1

test-main: $(VENV)/.test $(VENV)/.azurite
	$(PYTEST) -rs

test-tokenizers-1: $(VENV)/.test
	$(WITH_TOKENIZERS_1) $(BIN)/python -m pytest -m 'not bytes_only' tests/test_tokenizer*.py tests/test_stored.py tests/test_released.py

# Tries every code point on every engine, and notes what passed, so that `make test` need not do it again.
sweep: $(VENV)/.test
	rm -f tests/swept.txt
	$(PYTEST) $(SWEEP)
	$(WITH_TOKENIZERS_1) $(PYTEST) $(SWEEP)
	sort -o tests/swept.txt tests/swept.txt

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/pyvenv.cfg: .python-version
	"$(PYTHON)" -m venv --clear $(VENV)

$(VENV)/.base: pyproject.toml $(VENV)/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: pyproject.toml $(VENV)/pyvenv.cfg
	$(INSTALL) --editable '.[test]'
	$(INSTALL) --no-deps --upgrade --target $(TOKENIZERS_1) 'tokenizers>=1'
	touch $@

$(VENV)/.azurite: $(VENV)/pyvenv.cfg
	if command -v npm >/dev/null; then npm install --silent --no-audit --no-fund --prefix $(VENV) azurite@latest && touch $@; \
	else echo "There is no Node.js, so the Azure tests will be skipped."; fi
