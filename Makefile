PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

# make fineweb
MODEL ?= gpt2
TYPE ?= classic
VERSION ?= 10B
RECIPE_classic := fineweb
RECIPE_edu := fineweb-edu

DEMO := runs/demo

# make gpu-check
PARTS ?= gpt2 speedrun document-mask learning tests shapes
PROFILES ?= runs/gpu-check

.PHONY: help install demo fineweb test pytest soak lint bytecode quick bench gpu-check

help:
	@echo 'make demo       from the standard library to a GPT that writes Python, in $(DEMO)/'
	@echo 'make fineweb    [MODEL=gpt2|llama] [TYPE=classic|edu] [VERSION=10B|100B|350B] [INPUT=dir] [ARGS=...]'
	@echo 'make install    only set up .venv/, as all of these do first'
	@echo 'make test       lint, types and every kind of test; make quick leaves out the slow ones'
	@echo 'make soak       the long repetitions that make test leaves out; with weed and rclone on PATH, real S3 servers'
	@echo 'make bench      every comparison [CORPUS=folder of Parquet] [ARGS=names]'
	@echo 'make gpu-check  timings and tests on a GPU, with the Python at hand [PARTS="$(PARTS)"] [PROFILES=$(PROFILES)]'

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@echo 'setting up .venv/: a few minutes, the first time'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	@touch $@

.venv/installed-test: .venv/installed
	$(INSTALL) --editable '.[test]'
	@touch $@

# Python's standard library is code with English comments, and some generated files. Its tables of
# characters are in no language, and its copy of the manual is one huge file.
demo: install
	$(BIN)/shardmill prep stdlib --out $(DEMO)/raw
	$(BIN)/shardmill score $(DEMO)/raw language
	$(BIN)/shardmill curate $(DEMO)/raw --where 'language == "en"' --max-doc-tokens 100k --out $(DEMO)/clean
	$(BIN)/shardmill report $(DEMO)/raw $(DEMO)/clean --out $(DEMO)/report.html
	$(BIN)/shardmill fit-tokenizer $(DEMO)/clean --vocab-size 4096 --out $(DEMO)/python.json
	$(BIN)/shardmill retokenize $(DEMO)/clean $(DEMO)/python $(DEMO)/python.json
	$(BIN)/shardmill train --shards $(DEMO)/python --out $(DEMO)/gpt \
		--model speedrun-plus-tiny --seq-len 128 --batch-size 16 --steps 450
	$(BIN)/shardmill generate $(DEMO)/gpt --prompt "$$(printf 'class Queue:\n    def __init__(self')" \
		--samples 3 --max-tokens 80 --temperature 1 --min-p 0.05

fineweb: install
	$(BIN)/shardmill prep $(or $(RECIPE_$(TYPE)),$(error TYPE is classic or edu)) \
		--tokenizer '$(MODEL)' --version '$(VERSION)' $(if $(INPUT),--input '$(INPUT)') $(ARGS)

# Three files at a time, in the order that tests/conftest.py gives them. That keeps two cores busy,
# since many tests wait for a server.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

# The tests start many processes. Under PYTHONDONTWRITEBYTECODE each would compile anew.
bytecode: .venv/installed-test
	$(BIN)/python -m compileall -q shardmill benchmarks

# mypy uses one core, so it runs beside the tests.
test:
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: bytecode
	$(PYTEST) -m 'not soak' $(ARGS)

soak: bytecode
	$(PYTEST) -m soak $(ARGS)

quick: lint bytecode
	$(PYTEST) -m 'not slow and not soak' $(ARGS)

lint: .venv/installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/installed-test
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m benchmarks $(if $(CORPUS),--corpus '$(CORPUS)') $(ARGS)

gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --parts $(PARTS) --out '$(PROFILES)' $(ARGS)
