PYTHON ?= python3

# Hundreds of tests start Python, and without bytecode each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo search serve test test-gpu test-tensorflow soak sanitize lint check-dist docs notebooks bench plot accuracy clean

# The demo imports a small part of what it installs, so compiling all of that would only delay it.
.venv/.demo: PIP_FLAGS = --quiet --no-compile
demo: .venv/.demo
	@echo "Starting examples/digits_service.py ..."
	@.venv/bin/python examples/digits_service.py

# The query travels in the environment, so that its quotes and dollars stay text.
QUERY ?= What happens when a step times out?
search: export SEARCH_QUERY := $(value QUERY)
unexport QUERY
search: .venv/.examples
	@.venv/bin/python examples/semantic_search.py $(SEARCH_ARGS) -- "$$SEARCH_QUERY"

serve: .venv/.examples
	.venv/bin/python examples/rerank_server.py

test: .venv/.test
	.venv/bin/python -m pytest --numprocesses=auto --dist=worksteal $(PYTEST_ARGS)

# For CUDA 13, pass GPU_EXTRA=gpu-cuda13.
GPU_EXTRA ?= gpu

# Given PYTHON, it installs nothing, since machines with GPUs are often offline.
ifeq ($(origin PYTHON),file)
GPU_PYTHON = .venv/bin/python
test-gpu: .venv/.test .venv/.$(GPU_EXTRA)
else
GPU_PYTHON = $(PYTHON)
endif
test-gpu:
	FLOWEXEC_REAL_GPU=1 PYTHONPATH=src $(GPU_PYTHON) -m pytest tests/devices $(PYTEST_ARGS)

test-tensorflow: .venv-bench/.bench
	.venv-bench/bin/python -m pytest -o addopts=--import-mode=importlib -W ignore tests/with_tensorflow

STEPS ?= 1000000
LIBRARIES ?= asyncio uvloop trio
soak: .venv/.test
	for library in $(LIBRARIES); do \
		.venv/bin/python scripts/soak.py --steps $(STEPS) --library $$library || exit; \
	done

# Python is not built with the sanitizers, so they are preloaded; and it leaks by design.
SANITIZERS = -g -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: .venv/.test
	CC="env -u LD_PRELOAD gcc $(SANITIZERS)" CXX="env -u LD_PRELOAD g++ $(SANITIZERS)" \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc \
	.venv/bin/python -m pytest --capture=sys $(addprefix tests/plugins/test_,buffers.py c_api.py cpp_api.py cpp_helpers.py steps.py string_tensors.py threads.py) \
		$(addprefix tests/devices/test_,fused_rows.py gathers.py products.py)

lint: .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

PYTHONS ?= python3.11 python3.13
check-dist: .venv/.lint
	.venv/bin/python scripts/check_dist.py $(PYTHONS)

docs: .venv/.test
	.venv/bin/python scripts/op_reference.py docs/ops.md
	.venv/bin/python scripts/model_support.py docs/models.md
	.venv/bin/python scripts/example_model.py examples/tiny.onnx
	.venv/bin/python scripts/readme_drawing.py docs/drawing.svg
	.venv/bin/python scripts/public_api.py tests/public_api.txt

notebooks: .venv/.test
	.venv/bin/python scripts/refresh_notebooks.py notebooks/*.ipynb

# The peers take over a gigabyte, so they get an environment of their own.
bench: .venv-bench/.bench $(if $(shell command -v nvidia-smi),.venv-bench/.$(GPU_EXTRA))
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE PYTHONPATH=examples \
	.venv-bench/bin/python benchmarks/run.py --only $(ONLY) --graphs $(GRAPHS) --models $(MODELS)

plot: .venv-bench/.bench
	.venv-bench/bin/python benchmarks/plot.py docs/performance.md docs/performance.svg

accuracy: .venv-bench/.bench
	PYTHONPATH=examples .venv-bench/bin/python benchmarks/encoder_accuracy.py

clean:
	rm -rf .venv .venv-bench

# Each stamp records that one extra of pyproject.toml is installed.
define install
	@echo "Installing flowexec and its '$*' extra into $(@D) ..."
	@test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	@$(@D)/bin/python -m pip install $(PIP_FLAGS) --editable ".[$*]"
	@touch $@
endef

.venv/.%: pyproject.toml
	$(install)

.venv-bench/.%: pyproject.toml
	$(install)
