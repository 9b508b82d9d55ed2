# Development uses the latest Python for which ONNX Runtime, an oracle of the tests, is built.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt

# What the tests use to build C programs and to run other CPUs' code, and the Debian packages that have it.
PROGRAMS = $(or $(TILECAST_CHROMIUM),chromium) c++ readelf $(foreach cpu,x86_64 aarch64 riscv64,qemu-$(cpu) $(cpu)-linux-gnu-gcc)
FOREIGN = $(if $(filter aarch64,$(shell uname -m)),gcc-x86-64-linux-gnu libc6-dev-amd64-cross,gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
PACKAGES = chromium g++ qemu-user gcc-riscv64-linux-gnu libc6-dev-riscv64-cross $(FOREIGN)
APT = $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get --quiet --yes
ROCM ?= build/rocm

.PHONY: demo test programs bytecode lint test-pretrained test-published test-slow test-floors test-onnx test-opinfo test-iree \
	test-architectures digests bench bench-blocks bench-published bench-first-answer bench-generation gpu-report record-instructions

demo: $(VENV)/.base
	$(BIN)/python examples/make_model.py build/demo
	$(BIN)/tilecast compile build/demo/model.onnx -o build/demo/model.tcm
	$(BIN)/tilecast run build/demo/model.tcm --input @build/demo/input.npy --expected_output @build/demo/expected.npy
	$(BIN)/tilecast profile build/demo/model.tcm --input @build/demo/input.npy --trace build/demo/trace.json

# The system's packages are installed while Python's are.
test:
	$(MAKE) --jobs 2 --output-sync programs lint bytecode
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

programs:
	@which $(PROGRAMS) > /dev/null || { $(APT) update && $(APT) install --no-install-recommends $(PACKAGES); }

# As an installed package has it. Where Python writes none itself, each process of the tests would compile the source.
bytecode: $(VENV)/.dev
	$(BIN)/python -m compileall -q src

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-pretrained: $(VENV)/.dev programs
	$(BIN)/pytest -m pretrained

test-published: $(VENV)/.dev build/applications
	$(BIN)/pytest -m published $(ARGS)

test-slow: $(VENV)/.dev programs $(ROCM)/lib/libamdhip64.so
	TILECAST_TEST_ROCM=$(ROCM) $(BIN)/pytest -m slow --numprocesses auto --maxprocesses 4

# The oldest release of each dependency that pyproject.toml accepts, laid over the usual ones. torch is left out for its
# size. transformers wants a later safetensors than Tilecast does, so each of those two has a round without the other.
# The standard node tests come with onnx, and in another form with old releases.
FLOORS = $(shell grep -oE '[a-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' | sort -u)
define test_floors_without
	rm -rf build/floors
	$(BIN)/python -m pip install --quiet --target build/floors $(filter-out torch% $(1)%,$(FLOORS))
	PYTHONPATH=$(abspath build/floors) $(BIN)/pytest --disable-plugin-autoload -k "not standard_node" $(foreach name,$(2),$(shell find tests -name test_$(name).py))
endef

test-floors: $(VENV)/.dev
	$(call test_floors_without,transformers,cli cuda_bindings jax model_cache narrow_types onnx parameters)
	$(call test_floors_without,safetensors,generation_models generation_settings)

test-onnx: $(VENV)/.dev
	$(BIN)/python conformance/onnx_nodes.py $(ARGS)

test-opinfo: $(VENV)/.dev
	$(BIN)/python conformance/torch_ops.py $(ARGS)

test-iree: $(VENV)/.dev
	$(BIN)/python conformance/iree_e2e.py $(IREE) $(ARGS)

digests: $(VENV)/.dev
	@$(BIN)/python conformance/digests.py $(ARGS)

test-architectures: $(VENV)/.dev
	$(BIN)/python conformance/architectures.py $(ARGS)

# These two install nothing, so that they run without a network. GPU_PYTHON needs PyTorch for CUDA.
GPU_PYTHON ?= python3
ON_GPU = JAX_PLATFORMS=cpu PYTHONPATH=src:$$PYTHONPATH $(GPU_PYTHON)
# Only the files with such tests, since the others import packages that a GPU machine may lack.
GPU_TESTS = $(shell grep -rlE --include='test_*.py' '^def test_.*\b(gpu|nvidia|every_gpu|two_gpus|cuda)\b|mark\.gpu|on_hardware' tests)
SECTIONS ?= tests gemm sparse attention models decode

gpu-report:
	$(if $(filter tests,$(SECTIONS)),$(ON_GPU) -m pytest -m gpu --numprocesses auto --maxprocesses 16 $(GPU_TESTS))
	$(if $(filter-out tests decode,$(SECTIONS)),$(ON_GPU) benchmarks/gpu.py $(filter-out tests decode,$(SECTIONS)) $(ARGS))
	$(if $(filter decode,$(SECTIONS)),$(ON_GPU) benchmarks/gpu_decode.py)

record-instructions:
	$(ON_GPU) tests/support/instruction_probes.py $(or $(FILE),build/instructions.npz)

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-blocks: $(VENV)/.dev
	$(BIN)/python benchmarks/block_table.py $(ARGS)

bench-published: $(VENV)/.dev
	$(BIN)/python benchmarks/published_files.py $(ARGS)

bench-first-answer: bytecode build/applications
	$(BIN)/python benchmarks/first_answer.py $(ARGS)

bench-generation: $(VENV)/.dev
	$(INSTALL) --no-binary llama-cpp-python gguf llama-cpp-python
	$(BIN)/python benchmarks/generation.py speed $(ARGS)

$(VENV)/.base: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps nvidia-cuda-nvcc  # For ptxas alone.
	touch $@

# They lie outside the environment, since some of them name older Pythons and older libraries.
build/applications: conformance/applications.txt | $(VENV)/.dev
	rm -rf $@ $@.draft
	$(INSTALL) --no-deps --ignore-requires-python --target $@.draft --requirement $<
	mv $@.draft $@

# The real HIP library, which the tests run over a mock of the layer below it.
$(ROCM)/lib/libamdhip64.so:
	micromamba create --yes --quiet --prefix $(abspath $(ROCM)) --channel conda-forge hip-runtime-amd=6.3.3

# Without its dependencies, OpenVINO comes without its telemetry.
$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) iree-base-runtime matplotlib
	$(INSTALL) --no-deps openvino
	touch $@
