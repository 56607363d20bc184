# Every target sets up what it needs in .venv. All that must be there is Python 3.11 or newer.
#
#   make lab         open the tutorials in JupyterLab        (ARGS="--port 9000" goes to Jupyter)
#   make test        the default tests                       (ARGS="tests/data -x" goes to pytest)
#   make test-slow   the slow tests
#   make test-site   build the site, and test it in a browser
#   make test-gpu    the hardware acceptance and the GPU tests (needs an NVIDIA GPU)
#   make lint        ruff, mypy and the import layers
#   make hooks       have ruff check each commit
#   make site        the lessons and the manual as a static site, in _site/
#   make notebooks   rebuild the tutorials' stored outputs   (ARGS="03 04" names some)

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The extra that suits the NVIDIA driver, or nothing. Drivers from 580 on run CUDA 13, and those
# from 525 on run CUDA 12. Set CUDA= to do without.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. 'NR == 1 && $$1 ~ /^[0-9]+$$/ && $$1 >= 525 { print ($$1 >= 580 ? "cuda13" : "cuda12") }')
CUDA := $(CUDA)
# Two builds of CuPy would overwrite each other, so a CUDA 12 machine tests with its own.
TEST_CUDA := $(if $(filter cuda12,$(CUDA)),test-cuda12,test-cuda)

# Two workers with one BLAS thread each; tests that share the browser stay on one worker.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: lab test test-slow test-site test-gpu lint hooks site notebooks
.NOTPARALLEL:

lab: $(VENV)/has-$(or $(CUDA),base)
	$(BIN)/amptutor lab $(ARGS)

test: $(VENV)/has-test $(VENV)/has-$(TEST_CUDA)
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/has-test $(VENV)/has-$(TEST_CUDA)
	$(PYTEST) -m "slow and not site" $(ARGS)

# After test-slow this is quick, since the site takes the notebooks' runs from there.
test-site: site
	$(BIN)/python -m pytest -m site tests/site $(ARGS)

# One line, so that the tests run even if the doctor fails.
test-gpu: $(VENV)/has-test $(VENV)/has-$(or $(CUDA),base)
	$(BIN)/amptutor doctor --full --json $(VENV)/doctor.json; doctor=$$?; \
	$(BIN)/python -m pytest --device cuda tests/backends/cuda/on_device tests/ops/test_table.py $(ARGS) \
	&& exit $$doctor

lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

hooks: $(VENV)/has-lint
	$(BIN)/pre-commit install

site: $(VENV)/has-test $(VENV)/has-site
	$(BIN)/python -m tests.site.build

notebooks: $(VENV)/has-test
	$(BIN)/python -m tests.tutorials.rebuild $(ARGS)

# pip comes last when an environment is made, so one that was left half made is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "amptutor needs Python 3.11 or newer. Name one, as in: make lab PYTHON=python3.12"; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)

# An empty file has-NAME records that the extra NAME is installed; "base" is the package alone.
$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(PIP_INSTALL) --editable ".$(if $(filter-out base,$*),[$*])"
	@touch $@
