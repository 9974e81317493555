PYTHON ?= python3
BIN := .venv/bin
# For `make evidence`: a folder with abide1/study.toml and adhd200/study.toml.
DATA ?= data
PYDFC := pydfc==1.0.8 hmmlearn==0.3.3 ksvd==0.0.3 pycwt==0.5.0b0 seaborn==0.13.2 tqdm==4.70.2
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-all lint docs reference pictures evidence

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --constraint constraints.txt --editable ".[consortium,dev]"
	touch $@

demo: install
	$(BIN)/feddose demo

test: install
	$(PYTEST) -m "not long"

test-all: install
	$(PYTEST)

lint: install docs
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, in build/site. Any warning fails it.
docs: install
	$(BIN)/mkdocs build --strict

# The manual's pages that are generated from the code, and the tutorial's pictures.
reference: install
	$(BIN)/python scripts/reference.py

pictures: install
	$(BIN)/python scripts/tutorial.py

# Every generated table and figure of the docs. OPTIONS=--resume goes on after an interruption.
evidence: install
	$(BIN)/python -m pip install --quiet --no-deps opacus==1.6.0 opt_einsum==3.4.0 $(PYDFC)
	$(BIN)/python benchmarks/everything.py $(DATA) $(OPTIONS)
