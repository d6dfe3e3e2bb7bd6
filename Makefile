PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(VENV)/bin/lusi-run pipelines/digits.toml

test: $(VENV)/.installed-test
	$(VENV)/bin/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

# The stamp's suffix names the extra.
$(VENV)/.installed-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/pip install --quiet --editable '.[$*]'
	touch $@ $(VENV)/.installed
