PYTHON ?= python3
UV ?= .venv/bin/uv
export ORT_DISABLE_TELEMETRY = 1

PINNED = --quiet --constraint deploy/requirements/cpu.txt
LOCK = $(UV) pip compile --quiet --upgrade --universal --python-version 3.11 --fork-strategy fewest \
	--extra grpc --extra otel --no-annotate --custom-compile-command 'make lock' pyproject.toml

.PHONY: serve test lint soak fuzz fuzz-programs test-gpu-build test-openvino test-image test-ray test-pretrained lock protocol operator-list operator-store schemas conformance benchmark fixtures demo-model

serve: .venv/installed
	.venv/bin/torchless serve --demo

test: .venv/ready
	.venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

soak: .venv/ready
	.venv/bin/python -m scripts.soak

# Every parser gets its turn, whatever the earlier ones found.
fuzz: .fuzz/ready
	status=0; for parser in pt2 pte xnnpack ptl torchscript onnx requests; do \
		OPENBLAS_NUM_THREADS=1 .fuzz/bin/python -m scripts.fuzz $$parser build/fuzz --minutes 10 || status=1; \
	done; exit $$status

test-gpu-build: .gpu/ready
	.gpu/bin/python -m pytest deploy/checks/test_gpu_build.py

test-openvino: .openvino/ready
	.openvino/bin/python -c 'import torchless; assert "openvino" in torchless.available_providers()'
	.openvino/bin/pytest tests/runtime/test_providers.py

test-image: .venv/ready
	.venv/bin/pytest --capture=no deploy/checks/test_image.py

# Ray listens on every interface, so it gets a network namespace that has only loopback.
test-ray: .ray/ready
	unshare --map-root-user --net sh -c 'ip link set lo up && .ray/bin/pytest deploy/checks/test_ray_serve.py'

# The other builds of onnxruntime install the same files as the plain one, so each takes its place.
lock: $(UV)
	$(LOCK) --output-file deploy/requirements/cpu.txt
	echo 'onnxruntime-gpu[cuda,cudnn]' | $(LOCK) - --no-emit-package onnxruntime --output-file deploy/requirements/cuda.txt
	echo onnxruntime-openvino | $(LOCK) - --no-emit-package onnxruntime --output-file deploy/requirements/openvino.txt

protocol: .venv/ready
	cd service/torchless_service/_wire && $(abspath .venv/bin/python) -m grpc_tools.protoc \
		--proto_path=. --descriptor_set_out=inference.binpb inference.proto

operator-list: .venv/ready
	.venv/bin/python -m scripts.list_operators > docs/operators.md

# The targets below need PyTorch and ExecuTorch, which live in an environment of their own.

operator-store: .oracle/ready
	.oracle/bin/python -m conformance.recording

schemas: .oracle/ready
	.oracle/bin/python -m scripts.list_schemas > runtime/torchless/_formats/schemas.txt

conformance: .oracle/ready
	.oracle/bin/pytest --numprocesses auto --dist worksteal conformance

test-pretrained: .oracle/ready
	.oracle/bin/pytest conformance/pretrained_tasks.py conformance/pretrained_generation.py conformance/pretrained_manual.py

fuzz-programs: SEED ?= $(shell date +%s)0000
fuzz-programs: .oracle/ready
	.oracle/bin/python -m fuzzing --seed $(SEED) --count 3000

benchmark: .venv/ready .oracle/ready
	.oracle/bin/python -m benchmarks

fixtures: .oracle/ready
	.oracle/bin/python -m scripts.make_fixtures
	.oracle/bin/python -m scripts.make_decoder_fixtures
	.oracle/bin/python -m scripts.make_generation_fixtures
	.oracle/bin/python -m scripts.make_attention_fixtures
	.oracle/bin/python -m scripts.make_onnx_fixtures
	.oracle/bin/python -m scripts.make_device_fixtures
	.oracle/bin/python -m scripts.make_task_fixtures
	.oracle/bin/python -m scripts.make_task_settings
	.oracle/bin/python -m scripts.make_memory_fixtures
	.oracle/bin/python -m scripts.make_script_fixtures

demo-model: .oracle/ready
	.oracle/bin/python -m pip install --quiet matplotlib
	.oracle/bin/python -m scripts.train_demo

.venv/installed: pyproject.toml deploy/requirements/cpu.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install $(PINNED) --editable .
	touch $@

.venv/ready: .venv/installed
	.venv/bin/pip install $(PINNED) --editable '.[dev]'
	touch $@

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv

.fuzz/ready: TOOLS = atheris
.ray/ready: TOOLS = pytest 'ray[serve]>=2.61'
.fuzz/ready .ray/ready: pyproject.toml deploy/requirements/cpu.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install $(PINNED) --editable . $(TOOLS)
	touch $@

# The other builds of onnxruntime, each in place of the plain one. NVIDIA's libraries are left out.
.gpu/ready: deploy/requirements/cuda.txt
.openvino/ready: deploy/requirements/openvino.txt
.gpu/ready .openvino/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	grep -v '^nvidia-' $(filter %.txt,$^) | $(@D)/bin/pip install --quiet --no-deps --requirement /dev/stdin
	$(@D)/bin/pip install --quiet --no-deps --editable .
	$(@D)/bin/pip install --quiet hypothesis pytest
	touch $@

.oracle/ready: pyproject.toml conformance/requirements.txt conformance/clients.txt
	$(PYTHON) -m venv .oracle
	.oracle/bin/pip install --quiet --requirement conformance/requirements.txt --requirement conformance/clients.txt --editable .
	touch $@
