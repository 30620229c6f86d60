MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
FOLDERS := bench checkpoint cli cluster decode deploy detokenizer distill engine golden prefill router text
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
TREE := build/tree/twostroke
TRL := build/trl/trl-1.20.0.dist-info
ORACLES := build/oracles/.installed
AGENTS := build/agents/.installed

.PHONY: help install serve test lint format chaos noisy-neighbours fuzz-api test-long test-lm-eval test-ray test-slurm test-recipe test-agents wheels test-gpu bench-gpu compile-gpu bench-peers compare tree

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile

install: $(VENV)/.installed ## Create the environment and install twostroke into it

serve: $(VENV)/.installed ## Serve MODEL, with the flags in ARGS
	@exec $(BIN)/twostroke serve $(MODEL) $(ARGS)

# The tests start hundreds of processes, which would each compile our source again if no bytecode were kept.
test: $(VENV)/.installed-test $(TRL) $(ORACLES) ## Run the tests on two workers; ARGS go to pytest, such as -n 0 or -n 8
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n auto --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.installed-test tree ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/tree $(BIN)/lint-imports --no-cache

format: $(VENV)/.installed-test ## Format the code
	$(BIN)/ruff format .

chaos: $(VENV)/.installed-test ## Kill and freeze workers and routers 300 times under load
	$(BIN)/python -m tests.e2e.chaos --faults 300 $(ARGS)

noisy-neighbours: $(VENV)/.installed-test ## Measure a plain stream beside heavy clients; ARGS names cases
	$(BIN)/python -m tests.e2e.noisy_neighbours $(ARGS)

fuzz-api: $(VENV)/.installed-test ## Fuzz the HTTP API from its OpenAPI description, at length
	$(BIN)/python -m pytest -q -s -m long tests/router/test_openapi.py $(ARGS)

test-long: $(VENV)/.installed-test ## Run the long forms of the tests: memory, prefix reuse, an install from git, emulated VNNI, more models
	$(BIN)/python -m pytest -q -s -m long --ignore tests/gpu --ignore tests/router/test_openapi.py $(ARGS)

# The harness gets an environment of its own, which sees this one's torch.
test-lm-eval: $(VENV)/.installed-test ## Compare lm-evaluation-harness's scores with those from transformers
	$(BIN)/python -m venv --without-pip build/lm-eval
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo build/lm-eval/lib/*/site-packages)/twostroke.pth"
	build/lm-eval/bin/python -m pip install 'lm-eval[api,hf]'
	$(BIN)/python -m tests.e2e.lm_eval_check build/lm-eval/bin/python $(MODEL)

test-ray: $(VENV)/.installed-test ## Run `ray up` on hosts made of network namespaces (root, Debian)
	scripts/apt-install.sh iproute2 openssh-client openssh-server rsync
	tests/e2e/hosts/isolate.sh $(BIN)/python -m pytest -m hosts tests/e2e/hosts/test_ray.py $(ARGS)

test-slurm: $(VENV)/.installed-test ## Run `sbatch` on hosts made of network namespaces (root, Debian)
	scripts/apt-install.sh iproute2 munge slurm-wlm
	tests/e2e/hosts/isolate.sh $(BIN)/python -m pytest -m hosts tests/e2e/hosts/test_slurm.py $(ARGS)

test-recipe: $(VENV)/.installed-test ## Run the DeepSeek-V4-Pro recipe in miniature through `sbatch` (root, Debian)
	scripts/apt-install.sh iproute2 munge slurm-wlm
	tests/e2e/hosts/isolate.sh $(BIN)/python -m pytest -s -m hosts tests/e2e/hosts/test_recipe.py $(ARGS)

test-agents: $(VENV)/.installed-test $(AGENTS) ## Run Codex, Claude Code and the Agents SDK on a scripted model, with no route out (root, Debian)
	scripts/apt-install.sh iproute2
	tests/e2e/hosts/isolate.sh $(BIN)/python -m pytest -m hosts tests/e2e/agents $(ARGS)

wheels: ## Gather the server's packages into build/wheels, for a GPU host without a network
	$(GPU_PYTHON) scripts/gpu.py wheels $(ARGS)

# These two need no network. GPU_PYTHON needs torch, Triton and transformers, and finds the rest in build/wheels.
test-gpu: ## Test the kernels, the engine and whole clusters on a GPU
	$(GPU_PYTHON) scripts/gpu.py test $(ARGS)

bench-gpu: ## Benchmark a GPU, on random weights
	$(GPU_PYTHON) scripts/gpu.py bench $(ARGS)

compile-gpu: $(VENV)/.installed-test ## Compile every Triton kernel for every GPU, and run the other long GPU checks, without a GPU
	$(BIN)/python -m pytest -q -m long tests/gpu $(ARGS)

bench-peers: $(VENV)/.installed-test ## Benchmark beside llama.cpp and vLLM
	$(BIN)/python -m twostroke.bench.peers $(ARGS)

compare: $(VENV)/.installed-test ## Compare with the checkout in OTHER; ARGS is text, speed or files
	$(BIN)/python -m tests.released.compare $(OTHER) $(ARGS)

# The package in its installed shape, made of links.
tree:
	@rm -rf $(TREE) && mkdir -p $(TREE)/kernels && touch $(TREE)/__init__.py $(TREE)/kernels/__init__.py
	@for path in $(FOLDERS) $(filter-out %/__pycache__,$(wildcard kernels/*)); do ln -s "$$PWD/$$path" $(TREE)/$$path; done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("twostroke needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	scripts/install-torch.sh $(BIN)/python
	$(BIN)/python -m pip install --editable .
	@touch $@

$(VENV)/.installed-test: $(VENV)/.installed
	$(BIN)/python -m pip install --editable '.[test]'
	@touch $@

# The tests read the chat templates that trl ships. They never import it, so its dependencies stay out.
$(TRL): | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-deps --no-compile --target $(@D) $(subst -,==,$(basename $(@F)))

# Kept out of the environment, where transformers would find them.
$(ORACLES): tests/support/oracles.txt | $(VENV)/.installed-test
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-deps --no-compile --no-build-isolation --target $(@D) --requirement $<
	@touch $@

# The SDK gets an environment of its own, with the `openai` that it asks for.
$(AGENTS): | $(BIN)/python
	$(BIN)/python -m venv $(@D)/venv
	$(@D)/venv/bin/python -m pip install openai-agents
	command -v npm || scripts/apt-install.sh npm
	npm install --prefix $(@D) --no-audit --no-fund @openai/codex @anthropic-ai/claude-code
	@touch $@
