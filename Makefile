# Every target sets up .venv first. To use an environment that you have installed into, add BIN=its/bin.
PYTHON ?= python3
BIN ?= .venv/bin
DATA ?= data
CCP ?= $(DATA)/ccp
CCP_URL ?= https://github.com/bearpaw/clothing-co-parsing
ECU ?= $(DATA)/ecu
SEEDS ?= 0 1 2 3 4
# Passed on to the command, such as ARGS="--set split.seed=1".
ARGS ?=

installed = $(if $(filter .venv/bin,$(BIN)),.venv/$(1).installed)
skinseg = "$(BIN)/skinseg"
python = "$(BIN)/python"
# A shell does not expand ~ inside quotes, and the quotes are needed for spaces.
path = $(if $(filter ~/%,$(firstword $(1))),$(HOME)$(patsubst ~/%,/%,$(1)),$(1))
data = $(call path,$(DATA))
ccp = $(call path,$(CCP))
on_ccp = --set "data.images=$(ccp)/photos" --set "data.masks=$(ccp)/annotations/pixel-level"
ecu = $(call path,$(ECU))
on_ecu = --set "data.images=$(ecu)/org/features" --set "data.masks=$(ecu)/org/labels"
ecu_lists = --set "split.train=$(ecu)/train.txt" --set "split.validation=$(ecu)/val.txt" --set "split.test=$(ecu)/test.txt"
# Runs the config $(1) with the options $(2) once for each seed, and compares the runs.
define over_seeds
	for seed in $(SEEDS); do \
	  $(skinseg) run configs/$(1).yaml $(2) $(ARGS) --set split.seed=$$seed --set "run_dir=runs/$@/$$seed" >/dev/null || exit; \
	done
	$(python) -m scripts.summarise_runs $(foreach seed,$(SEEDS),"runs/$@/$(seed)")
endef
# With glibc's defaults, training on a CPU spends two thirds of its time mapping memory.
malloc_settings = MALLOC_MMAP_THRESHOLD_=4000000000 MALLOC_TRIM_THRESHOLD_=4000000000

.PHONY: help demo test lint paper paper-ecu ecu-seeds ecu-full paper-ccp compare ablations ccp model bayes-model paper-model reference accuracy bench
.PRECIOUS: .venv/%.installed

help: ## List the targets
	@awk -F':.*## ' '/^[a-z-]+:.*## /{printf "%-12s %s\n", $$1, $$2}' Makefile

.venv/%.installed: pyproject.toml
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	touch $@

demo: $(call installed,base) ## Segment a sample photo into demo/
	$(python) -m scripts.demo demo/photos
	$(skinseg) segment demo/photos -o demo/out --output mask,overlay,cutout,score
	@echo "Look at demo/out/astronaut.overlay.jpg"

test: $(call installed,test) ## Run the tests
	$(python) -m pytest $(ARGS)

lint: $(call installed,lint) $(call installed,video) $(call installed,cluster) $(call installed,train) ## Check style, types and imports
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

paper: $(call installed,base) ## The paper on MCG-Skin: IMAGES=DIR MASKS=DIR
	$(skinseg) run configs/paper.yaml $(if $(IMAGES),--set "data.images=$(IMAGES)") $(if $(MASKS),--set "data.masks=$(MASKS)") $(ARGS)

paper-ecu: $(call installed,base) ## The paper on ECU: ECU=DIR, a copy of Skinny's dataset folder
	$(skinseg) run configs/ecu.yaml $(on_ecu) $(ARGS)

ecu-seeds: $(call installed,base) ## The same over several split seeds
	$(call over_seeds,ecu,$(on_ecu))

ecu-full: $(call installed,base) ## Every model on ECU's published lists, beside the published scores
	$(skinseg) run configs/ecu-full.yaml $(on_ecu) $(ecu_lists) $(ARGS)

ccp:
	@test -d "$(ccp)/photos" || test "$(origin CCP)" != file || git clone --depth 1 "$(CCP_URL)" "$(ccp)"

paper-ccp: $(call installed,base) ccp ## The paper on CCP, cloned unless CCP=DIR names a copy
	$(skinseg) run configs/ccp.yaml $(on_ccp) $(ARGS)

compare: $(call installed,base) ccp ## The same, with hue wrap, bayes and superpixel
	$(skinseg) run configs/compare.yaml $(on_ccp) $(ARGS)

ablations: $(call installed,base) ccp ## The same with 2-of-5 voting, over several split seeds
	$(call over_seeds,ablations,$(on_ccp))

model: $(call installed,train) ## Rebuild network-large from DATA=DIR and public repositories, on a CPU
	$(malloc_settings) $(python) -m scripts.training "$(data)" runs/training $(ARGS)

bayes-model: $(call installed,base) ## Refit the bundled bayes model to model-labelled photos in DATA=DIR
	$(skinseg) segment "$(data)/people" -m network-large -o runs/people-masks
	$(skinseg) run configs/bayes.yaml --set "data.images=$(data)/people" $(ARGS)
	$(python) -m scripts.bundle_model runs/bayes/tuned.npz bayes

paper-model: $(call installed,base) ccp ## Rebuild the bundled paper model
	$(skinseg) run configs/paper-model.yaml $(on_ccp) $(ARGS)
	$(python) -m scripts.bundle_model runs/paper-model/tuned.npz:no-hsv paper

reference: $(call installed,base) ## Write docs/commands.md from the commands' own help
	$(python) -m scripts.docs.command_reference >docs/commands.md

accuracy: $(call installed,video) ## The bundled models on the measuring sets in DATA=DIR and ECU=DIR
	@$(python) -m scripts.accuracy "$(data)" "$(ecu)" $(ARGS)

bench: $(call installed,video) ## Time everything on inputs made from DATA=DIR and ECU=DIR
	@$(python) -m scripts.benchmarks "$(data)" "$(ecu)" $(ARGS)
