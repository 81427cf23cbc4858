# Each target does its own set-up. `make test VENV=.venv-0.30 PINS=ci/vllm-0.30.txt` uses another vLLM.
PYTHON ?= python3
VENV ?= .venv
PINS ?= ci/vllm-0.36.txt
TESTS ?=
UV_VERSION = 0.13.15

.PHONY: demo test lint docs setup

demo: setup
	$(VENV)/bin/vllm-moe demo

test: setup
	VENV=$(VENV) ci/llama-cpp source
	$(VENV)/bin/pytest -n auto --maxprocesses 4 $(TESTS)

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: setup
	$(VENV)/bin/python -c 'from vllm_moe_plugin import patches; print(end=patches.manual_page())' > docs/developers/patches.md

setup: $(VENV)/installed

$(VENV)/installed: $(PINS) ci/tools.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check uv==$(UV_VERSION)
	$(VENV)/bin/uv pip install --python $(VENV) --compile-bytecode -r $(PINS) -r ci/tools.txt -e .
	touch $@
