# Each target sets up all that it needs in .venv. It takes Python, Rust and a C++ compiler.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(VENV)
export PYO3_PYTHON := $(BIN)/python
# Many tests start a Python process, and without cached bytecode each would compile torch's sources again.
unexport PYTHONDONTWRITEBYTECODE

INSTALL := $(BIN)/uv pip install --quiet
INSTALL_PACKAGE := $(INSTALL) --no-build-isolation --reinstall-package prime-kernels .
# Zig links against glibc 2.28, as torch's wheels do. nvcc needs GCC, and so its objects need GCC's C++ library.
build_wheel = CC_$(1)_unknown_linux_gnu=$(1)-linux-gnu-gcc CXX_$(1)_unknown_linux_gnu=$(1)-linux-gnu-g++ CXXSTDLIB= \
	$(BIN)/maturin build --release --locked --out dist --target $(1)-unknown-linux-gnu \
	--zig --compatibility manylinux_2_28 -- -C link-arg=$$($(1)-linux-gnu-g++ -print-file-name=libstdc++.so)
SANITIZE := compute-sanitizer --error-exitcode 1
OUR_KERNELS := --kernel-name kns=prime_kernels
VLLMS := .venv/vllm-0.33.0 .venv/vllm-0.36.0
QUICK_TESTS := tests/formats tests/gemm tests/linear tests/optim $(addprefix tests/layer/test_,layer.py lora.py rollouts.py) \
	$(addprefix tests/package/test_,docstrings.py imports.py recipe.py released.py) -k "not compil"
BINARY := tests/package/test_binary.py
LARGE := tests/stress/test_large.py
TRAINERS := $(addprefix tests/integrations/transformers/test_,trl.py sharding.py)
TRIALS ?= 200
SOME_TRIALS := $(BIN)/pytest tests/stress/test_trials.py --trials $(TRIALS)
DEVICE_SOURCES = $(shell find csrc python tests -name '*.cu' -o -name '*.cuh' -o -name '*.h')

.PHONY: demo check test binary interpret large integrations stress sanitize racecheck report wheels lint format

demo: .venv/build-tools
	@echo "Building for this machine. The first time takes a few minutes."
	PRIME_KERNELS_ARCH=$${PRIME_KERNELS_ARCH:-native} $(INSTALL_PACKAGE)
	$(BIN)/python examples/demo.py

check test binary interpret integrations wheels: export PRIME_KERNELS_REQUIRE := 1
check binary interpret integrations lint: export PRIME_KERNELS_TWINS := 1
# Each architecture takes minutes to compile, so `make test` builds only this machine's, or Hopper's if it has no GPU.
# Without a GPU, no test of that target runs the twins either.
HAS_GPU := $(shell command -v nvidia-smi)
test: export PRIME_KERNELS_ARCH ?= $(if $(HAS_GPU),native,9.0)
test: export PRIME_KERNELS_TWINS := $(if $(HAS_GPU),1,0)
# For each change. Once the device code is built, this takes under five minutes on two cores.
check: lint
	$(INSTALL_PACKAGE)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -r f -n 2 --dist worksteal $(QUICK_TESTS)

test: .venv/dev-tools
	$(INSTALL_PACKAGE)
	cargo test --release --locked --lib
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal $(addprefix --ignore ,$(BINARY) $(LARGE) $(TRAINERS))

# Builds for every GPU, and checks each kernel's instructions, registers and shared memory.
binary interpret: export PRIME_KERNELS :=
binary interpret: export PRIME_KERNELS_ARCH :=
binary: .venv/dev-tools
	$(INSTALL_PACKAGE)
	$(BIN)/pytest -n 2 --dist worksteal $(BINARY) tests/package/test_registry.py

# Runs the Blackwell kernels' PTX on the CPU. It needs every kernel for every target, and would skip its tests without.
interpret: .venv/build-tools
	cargo test --release --locked --package ptx-interpreter
	cargo test --release --locked --test stand_in

# After `make test`. One at a time, since each takes up to 13 GiB.
large:
	$(BIN)/pytest $(LARGE)

# Whole training runs, and other versions of the libraries that we plug into.
# vLLM brings a later torch, so the cache is compiled there too.
integrations: .venv/dev-tools .venv/oldest-transformers $(VLLMS)
	rm -rf target/wheel && $(BIN)/maturin build --release --locked --out target/wheel
	for venv in $(VENV) $(VLLMS); do $(INSTALL) --python $$venv --no-deps --reinstall target/wheel/*.whl || exit; done
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 $(TRAINERS)
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(VENV)/oldest-transformers $(BIN)/pytest tests/integrations/transformers/test_transformers*.py
	printf '%s\n' $(VLLMS) | xargs -P 2 -I {} env OMP_NUM_THREADS=1 {}/bin/pytest -q tests/integrations/vllm tests/package/test_released.py
	$(lastword $(VLLMS))/bin/pytest tests/layer/test_weight_cache.py -k compiler

# These three are for a GPU, after `make test`.
stress:
	$(BIN)/pytest tests/stress/test_trials.py tests/stress/test_endurance.py --trials 10000

# initcheck has to see torch's kernels write, so it alone watches them too. It cannot see TMA's stores.
sanitize racecheck: export PYTORCH_NO_CUDA_MEMORY_CACHING := 1
sanitize:
	$(SANITIZE) --tool memcheck $(OUR_KERNELS) $(SOME_TRIALS)
	$(SANITIZE) --tool synccheck $(OUR_KERNELS) $(SOME_TRIALS)
	PRIME_KERNELS_BACKEND=sm80 $(SANITIZE) --tool initcheck $(SOME_TRIALS) --untouched

racecheck:
	$(SANITIZE) --tool racecheck $(OUR_KERNELS) $(SOME_TRIALS)

# A failing step belongs in the report, and does not stop the next.
report: .venv/dev-tools
	PRIME_KERNELS_ARCH=$${PRIME_KERNELS_ARCH:-native} $(INSTALL_PACKAGE)
	{ git describe --always --dirty; nvidia-smi; $(BIN)/python -m prime_kernels; \
	  $(BIN)/pytest -q --tb=short; $(BIN)/python -m prime_kernels bench 2>&3; } 3>&2 2>&1 | tee report.txt
	@echo "Please send us report.txt."

# On x86-64. It also takes aarch64-linux-gnu-g++, and `rustup target add aarch64-unknown-linux-gnu`.
wheels: export PRIME_KERNELS_TWINS := 0
wheels: .venv/build-tools .venv/aarch64
	$(INSTALL) ziglang==0.17.1
	$(BIN)/maturin sdist --out dist
	$(call build_wheel,x86_64)
	PRIME_KERNELS_CUDART=$(VENV)/aarch64/nvidia/cu13/lib/libcudart_static.a $(call build_wheel,aarch64)

lint: .venv/dev-tools
	cargo fmt --all --check
	cargo clippy --release --locked --workspace --all-targets --all-features -- -D warnings
	$(BIN)/clang-format --dry-run --Werror $(DEVICE_SOURCES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: .venv/dev-tools
	cargo fmt --all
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

# The version that Prime-RL pins.
.venv/oldest-transformers: .venv/build-tools
	$(INSTALL) --target $@ 'transformers[kernels]==5.6.2'
	touch $@

.venv/vllm-%: .venv/build-tools tests/integrations/vllm/excludes.txt
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $@
	$(INSTALL) --python $@ --excludes tests/integrations/vllm/excludes.txt vllm==$* peft==0.22.0 pytest
	touch $@

.venv/aarch64: .venv/build-tools
	$(INSTALL) --target $@ --python-platform aarch64-manylinux_2_28 $$(grep -o 'nvidia-cuda-runtime==[0-9.]*' pyproject.toml)
	touch $@
