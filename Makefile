# Each target sets up all that it needs in .venv. It takes Python, Rust and a C++ compiler.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(VENV)
export PYO3_PYTHON := $(BIN)/python

INSTALL := $(BIN)/uv pip install --quiet
INSTALL_PACKAGE := $(INSTALL) --no-build-isolation --reinstall-package prime-kernels .
DEVICE_SOURCES = $(shell find csrc -name '*.cu' -o -name '*.cuh' -o -name '*.h')

.PHONY: demo test lint format

demo: .venv/build-tools
	@echo "Building for this machine. The first time takes a few minutes."
	PRIME_KERNELS_ARCH=$${PRIME_KERNELS_ARCH:-native} $(INSTALL_PACKAGE)
	$(BIN)/python examples/demo.py

test: export PRIME_KERNELS_REQUIRE := 1
test: .venv/dev-tools
	$(INSTALL_PACKAGE)
	cargo test --release --locked
	$(BIN)/pytest

lint: .venv/dev-tools
	cargo fmt --check
	cargo clippy --release --locked --all-targets --all-features -- -D warnings
	$(BIN)/clang-format --dry-run --Werror $(DEVICE_SOURCES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: .venv/dev-tools
	cargo fmt
	$(BIN)/clang-format -i $(DEVICE_SOURCES)
	$(BIN)/ruff format

.venv/build-tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check build uv
	$(INSTALL) $$($(BIN)/python -c 'import build; print(*build.ProjectBuilder(".").build_system_requires)')
	touch $@

.venv/dev-tools: .venv/build-tools
	$(INSTALL) --group dev
	touch $@
