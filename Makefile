PYTHON ?= python3

.PHONY: demo test lint bench clean

demo: .venv/.examples
	.venv/bin/python examples/digits_service.py

test: .venv/.test
	.venv/bin/python -m pytest $(PYTEST_ARGS)

lint: .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The peers take over a gigabyte, so they get an environment of their own.
bench: .venv-bench/.bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv-bench/bin/python benchmarks/run.py $(ONLY)

clean:
	rm -rf .venv .venv-bench

# Each stamp records that one extra of pyproject.toml is installed.
define install
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
endef

.venv/.%: pyproject.toml
	$(install)

.venv-bench/.%: pyproject.toml
	$(install)
