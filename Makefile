PYTHON ?= python3
export ORT_DISABLE_TELEMETRY = 1

.PHONY: serve test lint conformance test-image benchmark fixtures demo-model operator-list

serve: .venv/ready
	.venv/bin/torchless serve --demo

test: .venv/ready
	.venv/bin/pytest

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-image:
	$(PYTHON) scripts/check_image.py

operator-list: .venv/ready
	.venv/bin/python -m scripts.list_operators > docs/operators.md

# The targets below need PyTorch and ExecuTorch, which live in an environment of their own.

conformance: .oracle/ready
	.oracle/bin/pytest --numprocesses auto --dist worksteal conformance

benchmark: .oracle/ready
	.oracle/bin/python -m benchmarks.engines
	.oracle/bin/python -m benchmarks.mobile
	.oracle/bin/python -m benchmarks.decoding

fixtures: .oracle/ready
	.oracle/bin/python -m scripts.make_fixtures

demo-model: .oracle/ready
	.oracle/bin/python -m scripts.train_demo

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable '.[dev]'
	touch $@

.oracle/ready: pyproject.toml conformance/requirements.txt
	$(PYTHON) -m venv .oracle
	.oracle/bin/pip install --quiet --requirement conformance/requirements.txt --editable .
	touch $@
