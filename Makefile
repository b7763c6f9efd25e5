# Every target sets up what it needs in .venv. Only Python 3.15 or newer is needed beforehand.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The extra for the card's driver, if there is a card.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version: *\([0-9]*\).*/\1/p' | head -n 1)
DEVICE ?= $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda13),server)

# Generated stubs refuse a protobuf older than their generator, so this is the one for the oldest that normd supports.
GENERATOR := grpcio-tools==1.86.1
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -Iproto proto/normd/v1/normd.proto
INFERENCE_FOLDER := server/normd/server/inference
INFERENCE := .venv-protoc/bin/python -m grpc_tools.protoc -I$(INFERENCE_FOLDER) inference.proto

.PHONY: demo test lint format stubs check-stubs check-kernels check-deployment check-installs pins sanitize
.PRECIOUS: $(VENV)/extra-%

demo: $(VENV)/extra-$(DEVICE)
	$(BIN)/normd demo

# Many tests wait out a limit, so three run at once.
test: $(VENV)/extra-$(DEVICE) $(VENV)/extra-test
	$(BIN)/pytest -q -n 3 --dist loadfile $(ARGS)

lint: $(VENV)/extra-test $(VENV)/extra-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: $(VENV)/extra-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

stubs: .venv-protoc/ready
	$(PROTOC) --python_out=proto --pyi_out=proto --grpc_python_out=proto
	$(INFERENCE) --descriptor_set_out=$(INFERENCE_FOLDER)/inference.binpb

check-stubs: .venv-protoc/ready
	fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && \
	$(PROTOC) --python_out=$$fresh --pyi_out=$$fresh --grpc_python_out=$$fresh && \
	$(INFERENCE) --descriptor_set_out=$$fresh/set && cmp $$fresh/set $(INFERENCE_FOLDER)/inference.binpb && \
	for stub in $$fresh/normd/v1/*; do diff -u proto/normd/v1/$${stub##*/} $$stub || exit; done

# NVRTC needs no card.
check-kernels: $(VENV)/extra-$(if $(CUDA),$(DEVICE),cuda13)
	$(BIN)/python -m tests.compile_kernels

check-deployment: $(VENV)/extra-test
	$(BIN)/pytest -q tests/deploy/check_systems.py

check-installs: $(VENV)/extra-test
	$(BIN)/pytest -q tests/check_installs.py

# The versions that go into the images.
pins: $(VENV)/extra-lint
	for extra in server cuda12 cuda13; do $(BIN)/uv pip compile --quiet --upgrade --no-header --no-annotate pyproject.toml \
	  --extra $$extra --python-version 3.15 --python-platform linux --output-file deploy/pins/$$extra.txt || exit; done

# It needs a card, and the CUDA toolkit's compute-sanitizer.
sanitize: $(VENV)/extra-$(DEVICE)
	for tool in memcheck racecheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 $(BIN)/python -m tests.sanitize_kernels || exit; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

.venv-protoc/ready:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/python -m pip install --quiet $(GENERATOR)
	touch $@
