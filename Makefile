# Every target sets up its own environment, at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# These work with the newest scikit-learn, but sklearn-compat does not yet declare so.
UNRESOLVABLE = imbalanced-learn sklearn-compat

.PHONY: demo test lint lock
.PRECIOUS: $(VENV)/%.installed

demo: $(VENV)/demo.installed
	$(BIN)/ede demo

test: $(VENV)/test.installed
	$(BIN)/pytest $(PYTEST_ARGS)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Pins new dependencies. `make lock LOCK_ARGS=--upgrade` also moves the rest to their newest releases.
lock: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --group lint --group ci --universal --python-version 3.14 \
		--no-annotate --custom-compile-command "make lock" --quiet --output-file constraints.txt $(LOCK_ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt uv

# The stem is a dependency group of pyproject.toml.
$(VENV)/%.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable . --group $*
	$(if $(filter demo,$*),,$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps $(UNRESOLVABLE))
	touch $@
