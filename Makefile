# make benchmark                  the demo, offline
# make benchmark NET=oval21       one of the paper's benchmarks; COUNT=50 and SOURCE=folder are optional
# make submission NET=oval21      a VNN-COMP submission; VERIFIER=abcrown adds proofs; see docs/submission.md
# make verify                     ask Marabou about one demo digit
# make certify                    the demo's certified accuracy under motion blur; OPTIONS="--count 50" is optional
# make paper NET=oval21 COUNT=2   compile, run and report one of the paper's experiments; see docs/paper.md
# make marabou                    install that verifier, where dualvnn finds it
# make test, make lint

PYTHON ?= python$(shell cat .python-version)
NET ?= demo
EXPERIMENT ?= ablation
VERIFIER ?= $(if $(filter demo,$(NET)),marabou,abcrown)
BIN := .venv/bin

# Values reach the shell through the environment, so that spaces and quotes in them stay text.
export NET COUNT SOURCE EXPERIMENT VERIFIER

.PHONY: benchmark submission verify certify paper marabou test lint

benchmark: .venv/.has-core
	@$(BIN)/dualvnn compile "$$NET" --out "vnncomp_instances/$$(basename "$$NET" .toml)" \
		$${COUNT:+--count "$$COUNT"} $${SOURCE:+--source "$$SOURCE"}

# A built-in has a table of its boundaries. A recipe, OPTIONS or a named VERIFIER needs a calibration.
NAMED_VERIFIER := $(if $(filter file,$(origin VERIFIER)),,$(VERIFIER))
NEEDS_CALIBRATION := $(NAMED_VERIFIER)$(OPTIONS)$(filter-out demo mnist_fc oval21 sri_resnet_a cifar100 tinyimagenet,$(NET))

ifeq ($(NEEDS_CALIBRATION),)
submission: .venv/.has-core
	@$(BIN)/dualvnn package "$$NET" --out "vnncomp_instances/$$NET-submission" \
		$${COUNT:+--image-count "$$COUNT"} $${SOURCE:+--source "$$SOURCE"}
else
submission: .venv/.has-attack $(filter marabou,$(NAMED_VERIFIER))
	@name=$$(basename "$$NET" .toml) && \
	$(BIN)/dualvnn calibrate "$$NET" --out "vnncomp_instances/$$name-calibrated" \
		$(if $(NAMED_VERIFIER),--verifier "$$VERIFIER",--no-verifier) \
		$${COUNT:+--count "$$COUNT"} $${SOURCE:+--source "$$SOURCE"} $(OPTIONS) && \
	$(BIN)/dualvnn package "vnncomp_instances/$$name-calibrated" --out "vnncomp_instances/$$name-submission"
endif

verify: .venv/.has-core marabou
	$(BIN)/dualvnn verify demo --verifier marabou
	$(BIN)/dualvnn verify demo --verifier marabou --strength 0.1 --noise 0

certify: .venv/.has-core marabou
	$(BIN)/dualvnn certify demo --blur motion:length=4 --noise 0 --verifier marabou --out generated/certify $(OPTIONS)

paper: FOLDER = "vnncomp_instances/$$(basename "$$NET")-$$EXPERIMENT"
paper: .venv/.has-report $(filter marabou,$(VERIFIER))
	@$(BIN)/dualvnn compile "recipes/$$EXPERIMENT.toml" --source "$${SOURCE:-$$NET}" --count "$${COUNT:-20}" --out $(FOLDER)
	@$(BIN)/dualvnn run $(FOLDER) --verifier "$$VERIFIER" --falsify-first || [ $$? = 1 ]  # an unsound answer: report shows it, then fails
	@$(BIN)/dualvnn report $(FOLDER)

marabou: .venv/.has-core
	@$(BIN)/dualvnn verifiers install marabou

test: .venv/.has-test marabou
	$(BIN)/python -m pytest

lint: .venv/.has-test .venv/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || \
		{ echo "dualvnn needs Python 3.14, and $(PYTHON) is not that. Install it, or name it: make PYTHON=PATH" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(filter core,$*),,[$*])'
	@touch $@
