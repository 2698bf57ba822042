PYTHON ?= python3
BIN := .venv/bin
BENCH := $(BIN)/python -m benchmarks
READY := .venv/ready
PAPER = "$(CHECKPOINT)" --preset $(PRESET)
UPDATES ?= 12000
SAMPLES ?= 2000

.PHONY: help setup demo test lint format paper bench bench-quality bench-straighten bench-speed bench-install

help: ## List these targets
	@grep -E '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 19

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

setup: $(READY) ## Install bossflow and its tools in .venv

demo: $(READY) ## Search the embedded model, and write out/demo/report.html
	$(BIN)/bossflow search demo --steps 4,6,10 --out out/demo

test: $(READY) ## Run the tests
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

lint: $(READY) ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(READY) ## Format the code
	$(BIN)/ruff format .

paper: $(READY) ## The paper's experiment; needs CHECKPOINT=file and PRESET=name
	@test -f "$(CHECKPOINT)" -a -n "$(PRESET)" || { echo "Set CHECKPOINT and PRESET: see docs/paper.md."; exit 1; }
	$(BIN)/bossflow search $(PAPER) --method bellman --steps 4,6,8 --out out/$(PRESET)
	$(BIN)/bossflow evaluate $(PAPER) --plan out/$(PRESET) --out out/$(PRESET)
	$(BIN)/bossflow straighten $(PAPER) --plan out/$(PRESET)/plan-6.json --loss paper --teacher paper --train full \
		--batch 15 --updates $(UPDATES) --samples $(SAMPLES) --out out/$(PRESET)/boss
	$(BIN)/bossflow evaluate out/$(PRESET)/boss --out out/$(PRESET)/boss

bench: bench-quality bench-straighten bench-speed bench-install ## Reproduce docs/benchmarks.md; resumes if stopped

bench-quality: $(READY) ## Errors and distances; needs REAL=images.npz and INCEPTION=weights
	@test -f "$(REAL)" -a -f "$(INCEPTION)" || { echo "Set REAL and INCEPTION: see docs/benchmarks.md."; exit 1; }
	for model in cifar demo flux sound; do $(BENCH).error $$model || exit 1; done
	for model in cifar demo; do $(BENCH).peers $$model || exit 1; done
	$(BENCH).distribution "$(REAL)" "$(INCEPTION)"
	$(BENCH).transfer

bench-straighten: $(READY) ## The straightening losses, and a LoRA on CIFAR
	$(BENCH).straightening demo
	OMP_NUM_THREADS=1 $(BENCH).straightening cifar

bench-speed: $(READY) ## Times and memory; run it on an idle machine
	$(BENCH).speed
	$(BENCH).breadth
	$(BENCH).memory

bench-install: $(READY) ## Install from a wheel, from git, and at the lowest declared versions
	$(BIN)/python scripts/check_install.py
