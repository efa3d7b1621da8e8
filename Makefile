# Each target installs what it needs into $(VENV), once.

PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue? Answer in two sentences.

# cuda12 or cuda13, by the NVIDIA driver; empty where there is no GPU.
CUDA ?= $(shell $(PYTHON) -c 'import ctypes as c; driver, version = c.CDLL("libcuda.so.1"), c.c_int(); \
	assert driver.cuInit(0) == 0; driver.cuDriverGetVersion(c.byref(version)); \
	print("cuda13" if version.value >= 13000 else "cuda12")' 2>/dev/null)

# The tests use PyTorch on the CPU only. Name an index of its CPU wheels to avoid the large CUDA build.
TORCH_INDEX ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
RUNTIME := $(shell find tmcy/runtime -name '*.pyx' -o -name '*.pxd')

# cython-lint and the tests start other programs of the environment by name.
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo install test lint sanitize clean

demo: install
	$(BIN)/tmcy generate "$(MODEL)" "$(PROMPT)" --max-new-tokens 128

# A second make looks at the runtime's age only after the installation, which compiles it too.
install: $(VENV)/.installed
	@$(MAKE) --silent $(VENV)/.built

test: install $(VENV)/.test-tools
	$(BIN)/python -m pytest $(ARGS)

lint: install $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(RUNTIME)
	$(BIN)/mypy
	$(BIN)/lint-imports

# The runtime's tests under the address and undefined-behaviour sanitizers, on a copy of the tree.
sanitize: $(VENV)/.test-tools
	rm -rf build/sanitize && mkdir -p build/sanitize
	tar c --exclude='*.so' --exclude=__pycache__ tmcy cuda tests setup.py pyproject.toml README.md LICENSE \
		| tar x -C build/sanitize
	cd build/sanitize && TMCY_SANITIZE=1 $(abspath $(BIN))/python setup.py --quiet build_ext --inplace
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/python -m pytest -s -m "not gpu" \
		tests/runtime tests/engine/test_state_machine.py tests/engine/test_threads.py

clean:
	rm -rf build dist $(VENV)/.built
	find tmcy/runtime \( -name '*.so' -o -name '*.cpp' \) -delete

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py | $(BIN)/python
	@echo "Installing into $(VENV) and compiling the runtime, for $(or $(CUDA),the CPU: no NVIDIA GPU was found)."
	$(INSTALL) "pip>=25" "setuptools>=77" "cython>=3.1"
	$(INSTALL) --no-build-isolation --editable ".[serve$(CUDA:%=,%)]"
	touch $@ $(VENV)/.built

$(VENV)/.built: $(RUNTIME)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

# "tmcy" here is the copy just installed, so nothing is compiled again. The last step puts back the CUDA
# bindings that tmcy wants, which PyTorch's CUDA build may have replaced.
$(VENV)/.test-tools: $(VENV)/.installed
	@echo "Installing the test tools into $(VENV)."
	$(INSTALL) $(TORCH_INDEX:%=--extra-index-url %) "tmcy[test]"
	$(INSTALL) --no-warn-conflicts "$(if $(CUDA),tmcy[$(CUDA)],cuda-bindings==12.*)"
	touch $@
