PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= In two sentences, what does a compiler do?

BIN := .venv/bin
INSTALL ?= $(BIN)/pip install --no-compile
VULKAN := $(CURDIR)/.venv/vulkan
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
SELDOM_IMPORTED := /(tests?|mypyc?|transformers/models/(?!auto/)\w+|torch/(_inductor|testing)|openai/resources|pygments/lexers|sympy/physics)/

# The tests start Python hundreds of times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-quick test-full test-published test-arm pytest lint setup tools vulkan-tools system-packages clean gpu-kit

# Compiles the model on the first run, and takes it from the cache after that.
run: setup
	$(BIN)/tvmstack run "$$MODEL" "$$PROMPT" --device cpu --temperature 0 --max-tokens 200 </dev/null
export MODEL PROMPT

test: tools
	$(MAKE) --no-print-directory --jobs 2 setup system-packages
	$(MAKE) --no-print-directory --jobs 2 pytest lint

# The engine, the server, the frontends and a few CPU builds. It runs no GPU kernel, and needs no system package.
test-quick: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder \
		tests/engine tests/server tests/frontend/onnx tests/test_docs.py tests/test_options.py \
		$(addprefix tests/artifact/test_,devices.py fuzzing.py loading.py stored.py) \
		$(addprefix tests/compiler/test_,fusions.py pipeline.py refusals.py token_ops.py) \
		$(addprefix tests/frontend/torch/test_,fusions.py ops.py) tests/runtime/parallel/test_sharding.py \
		--ignore tests/engine/test_windowed_model.py --ignore-glob 'tests/server/test_page*.py'

# Every pair of a case and a profile, published models, the Arm boards, every architecture, and all of ONNX's
# node tests.
test-full:
	TVMSTACK_TEST_EVERY_CASE=1 $(MAKE) --no-print-directory test
	$(MAKE) --no-print-directory test-published test-arm
	$(BIN)/python -m benchmarks.architectures
	$(BIN)/python -m benchmarks.onnx_node_tests

# tests/conftest.py puts the longest files first.
pytest: vulkan-tools system-packages
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Whole builds of published vision, speech and ranking models, beside Transformers. espeak-ng speaks to them.
test-published: vulkan-tools system-packages
	@command -v espeak-ng >/dev/null || { $(SUDO) apt-get update -qq \
		&& $(SUDO) apt-get install -qq -y --no-install-recommends espeak-ng; }
	$(BIN)/pytest tests/published/check_*.py

# A model built for the Arm boards, run from its bundle under qemu-user: docs/internals/testing.md.
test-arm: vulkan-tools system-packages
	@command -v "$${CXX_AARCH64:-aarch64-linux-gnu-g++}" >/dev/null || { $(SUDO) apt-get update -qq \
		&& $(SUDO) apt-get install -qq -y --no-install-recommends g++-aarch64-linux-gnu; }
	$(BIN)/python tests/backends/cpu/arm_system.py
	$(BIN)/pytest tests/backends/cpu/on_arm.py

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# A folder that tests and times the kernels on a GPU machine with no network: docs/internals/gpu-kit.md.
# It needs Vulkan's tools unless every --target is for CUDA or ROCm.
KIT_TARGETS = $(filter --target=%,$(subst --target ,--target=,$(strip $(KIT_OPTIONS))))
gpu-kit: $(if $(filter-out --target=cuda% --target=rocm%,$(or $(KIT_TARGETS),all)),vulkan-tools,setup)
	PATH="$(VULKAN)/bin:$$PATH" VULKAN_SDK="$(VULKAN)" $(BIN)/python -m benchmarks.gpu_kit.build $(KIT_OPTIONS)

# glslang, lavapipe and the validation layers, from conda-forge into .venv/vulkan.
vulkan-tools: setup
	$(BIN)/python tests/backends/vulkan/tools.py

# qemu runs the Arm kernels, HAProxy fronts replicas, Chromium runs the chat page, and bubblewrap
# runs proposed kernels.
# tests/server/browser.py looks for the same names.
system-packages: tools
	@has() { for name; do command -v "$$name" >/dev/null && return; done; return 1; }; \
	missing=""; \
	has qemu-aarch64 qemu-aarch64-static || missing="$$missing qemu-user"; \
	has haproxy /usr/sbin/haproxy || missing="$$missing haproxy"; \
	has bwrap || missing="$$missing bubblewrap"; \
	has "$$TVMSTACK_TEST_CHROMIUM" chromium-headless-shell chromium chromium-browser google-chrome \
		|| missing="$$missing chromium-headless-shell"; \
	[ -n "$$missing" ] || exit 0; \
	has apt-get && $(SUDO) apt-get update -qq \
		&& $(SUDO) apt-get install -qq -y --no-install-recommends $$missing || { \
		echo "Install these, then try again:$$missing. Any Chromium or Chrome will do, on PATH or named by" \
			"TVMSTACK_TEST_CHROMIUM; on Ubuntu, run: sudo snap install chromium" >&2; exit 1; }

setup: tools .venv/installed

# A linker for builds, git for the installation test, and Python's venv module.
tools:
	@missing=""; \
	command -v "$${CXX:-c++}" >/dev/null || missing="$$missing g++"; \
	command -v git >/dev/null || missing="$$missing git"; \
	$(PYTHON) -c "import ensurepip" 2>/dev/null || missing="$$missing python3 python3-venv"; \
	if [ -n "$$missing" ]; then \
		command -v apt-get >/dev/null || { echo "Install these, then try again:$$missing" >&2; exit 1; }; \
		$(SUDO) apt-get update && $(SUDO) apt-get install -y $$missing; \
	fi

.venv/installed: pyproject.toml constraints.txt | tools
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 or later is needed: set PYTHON.')"
	$(PYTHON) -m venv .venv
	$(INSTALL) --quiet --constraint constraints.txt --editable ".[all,dev]"
	@# On every core, where pip takes one. A few files are for newer Pythons, and fail.
	@$(BIN)/python -m compileall -qq -j 0 -x '$(SELDOM_IMPORTED)' .venv/lib/*/site-packages || true
	touch $@

clean:
	rm -rf .venv .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
