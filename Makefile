# `make help` lists the targets, and docs/running.md explains the variables.
.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help setup figures first-paper authors-learner gpu-plan reproduce recompute lock redraw publish status data lab html test test-slow test-oldest gpu-check bench bench-calls bench-campaign lint clean

# Plain assignments: the command line overrides them, but a stray variable in the shell does not.
PROFILE =
PROTOCOL =
DEVICE =
JOBS =
BUDGET =
SEEDS =
RECORDS =
SCHEDULER =
DELTA =
ALPHA_INDICES =
EPOCHS =
REPEATS =
MEASURES =
DATASETS =
SEED =
PYTHON = python3

VARIABLES := PROFILE PROTOCOL DEVICE JOBS BUDGET SEEDS RECORDS SCHEDULER DELTA ALPHA_INDICES \
	EPOCHS REPEATS MEASURES DATASETS SEED PYTHON
GIVEN := $(foreach name,$(.VARIABLES),$(if $(findstring command line,$(origin $(name))),$(name)))
UNKNOWN := $(filter-out $(VARIABLES) PACGIBBS_DATA PACGIBBS_CACHE CC CXX CUDA_% NVIDIA_% TORCH_% PYTORCH_% PIP_%,$(GIVEN))
ifneq ($(UNKNOWN),)
$(error unknown parameter $(UNKNOWN); the parameters are $(VARIABLES))
endif

# An active conda environment is used if it has what environment.yml asks for.
CONDA := $(and $(CONDA_PREFIX),$(wildcard $(CONDA_PREFIX)/conda-meta/nbval-*),$(wildcard $(CONDA_PREFIX)/conda-meta/loky-*))
ifeq ($(CONDA),)
RUN := .venv/bin/python
install = @$(PYTHON) tools/bootstrap.py $(1)
else
RUN := $(CONDA_PREFIX)/bin/python
install = @$(if $(filter pinned,$(1)),true,$(RUN) -m pip install --quiet --editable ".[$(1)]")
endif

# Always this checkout's library, and the environment's own Jupyter kernel.
export PYTHONPATH := $(CURDIR)/lib
export JUPYTER_PREFER_ENV_PATH := 1
# .venv is compiled as it is imported. Many containers set this, and each process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE
KERNELS := PYTHONSTARTUP="$(CURDIR)/tools/kernel_start.py"
# glibc would hand a step's memory back to the system, and fault it in again for the next.
TESTING := OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456

# $(call tool,command,default profile)
tool = @$(KERNELS) $(RUN) -m tools.figures $(1) "profile=$(or $(PROFILE),$(2))" "protocol=$(PROTOCOL)" \
	"device=$(DEVICE)" "jobs=$(JOBS)" "budget=$(BUDGET)" "seeds=$(SEEDS)" "records=$(RECORDS)" \
	"scheduler=$(SCHEDULER)" "delta=$(DELTA)" "alpha_indices=$(ALPHA_INDICES)" "epochs=$(EPOCHS)" \
	"repeats=$(REPEATS)" "measures=$(MEASURES)" "datasets=$(DATASETS)"
LOCK = $(RUN) -m uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate pyproject.toml
BESIDE = --constraint locks/pinned.txt
# A measure of your own goes beside the committed ones, and so has their scale.
USUAL = $(if $(MEASURES),paper,quick)

help: ## List the targets
	@sed -n 's/^\([a-z%-]*\):.*## \(.*\)/\1|\2/p' Makefile | sed 's/%/N/' | awk -F'|' '{printf "  make %-16s %s\n", $$1, $$2}'
	@echo "  Variables: PROFILE=quick|paper|reduced  PROTOCOL=released|described  DEVICE=auto|cpu|cuda"
	@echo "             JOBS=4  BUDGET=2h  SEEDS=2  RECORDS=folder  SCHEDULER=tcp://host:port"
	@echo "  To vary a figure: DELTA=0.01  ALPHA_INDICES=2,3,4  EPOCHS=20  REPEATS=10"
	@echo "                    MEASURES=my_measures.py:sharpness  DATASETS=mnist"

setup: ## Create .venv; the other targets do this when they need to
	$(call install,pinned)

figures: setup ## Compute and draw every figure (quick by default, into paper_figures/quick)
	$(call tool,figures,$(USUAL))

figure-%: setup ## The same for one figure, as in `make figure-2`
	$(call tool,figures figure=$*,$(USUAL))

first-paper: setup ## Compute and draw Figures 1 to 11 alone, with the whole zoo
	$(call tool,first_paper,paper)

authors-learner: setup ## Compute the six runs of the second paper's own learner, and draw them
	$(call tool,authors_learner,paper)

reproduce: setup ## Draw every figure again, recompute a sample of the runs within BUDGET, and compare
	@$(RUN) -m tools.reproduce "budget=$(BUDGET)" "seed=$(SEED)" "jobs=$(JOBS)" "device=$(DEVICE)"

recompute: setup ## Replace the published chains that do not repeat exactly, within BUDGET
	@$(RUN) -m tools.recompute "budget=$(BUDGET)" "jobs=$(JOBS)"

redraw: setup ## Draw paper_figures from the published records; needs no data
	$(call tool,redraw,paper)

publish: setup ## Pack new runs with the published ones; update figures, gallery and notebooks
	$(call tool,publish,paper)

status: setup ## Count the paper's runs done and left, with a time estimate
	$(call tool,status,paper)

data: setup ## Find or download the full data sets, and verify them
	$(call tool,data,paper)

lab: setup ## Open the notebooks in JupyterLab
	@$(RUN) -m tools.trust
	$(RUN) -m jupyterlab --ServerApp.root_dir=. --LabApp.app_settings_dir=tools/lab \
		--ContentsManager.pre_save_hook=tools.saving.without_versions \
		notebooks/00_start_here.ipynb

html: setup ## Build the site, with the notebooks, docs and explorer, in build/html
	@$(RUN) -m tools.site

test: setup ## Run pytest, and nbval on every notebook
	$(TESTING) $(KERNELS) PACGIBBS_PUBLISHED_ONLY=1 $(RUN) -m pytest -n 2 --dist loadscope --nbval --nbval-current-env --nbval-sanitize-with tests/nbval.cfg

test-slow: ## Run the packaging, cluster, kill, browser and fine-tuning tests
	$(call install,fine-tuning)
	$(TESTING) $(RUN) -m pytest -n 2 --dist loadfile -m slow -rs tests

# The lower bounds in pyproject.toml. numpy's and pandas's are Colab's versions.
OLDEST := numpy==2.1.3 pandas==2.2.3 scipy==1.14.1 matplotlib==3.9.2 narwhals==2.0.0 torch==2.11.0 \
	torchvision==0.26.0

build/oldest/installed: Makefile pyproject.toml
	$(PYTHON) -m venv build/oldest
	build/oldest/bin/python -m pip install --quiet --editable . $(OLDEST) \
		hypothesis ipykernel nbval pytest pytest-xdist scikit-learn
	touch $@

test-oldest: build/oldest/installed ## Run the notebooks and the certificates' tests on the oldest supported libraries
	OMP_NUM_THREADS=1 build/oldest/bin/python -m pytest -n 2 --dist loadscope --nbval-lax \
		--nbval-current-env notebooks tests/campaign/test_store.py tests/certificates/test_certify_holdout.py tests/intake/test_own_call.py

gpu-check: setup ## Check and time the CUDA path, and write build/gpu.json
	@$(RUN) tools/gpu_check.py

gpu-plan: setup ## Count the steps that one GPU would be sent for the first paper
	@$(RUN) -m tools.gpu_plan

bench: ## Time an SGLD step, and write build/bench.json
	$(call install,bench)
	@$(RUN) -m tools.bench

bench-calls: setup ## Time whole calls, and write build/bench_calls.json
	@$(RUN) -m tools.bench_calls

bench-campaign: setup ## Time planning and scheduling, and write build/bench_campaign.json
	@$(RUN) -m tools.bench_campaign

lint: setup ## Run ruff and mypy
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

lock: setup ## Resolve every package again, and write locks/
	$(RUN) -m pip install --quiet uv
	$(LOCK) --upgrade --extra pinned --output-file locks/pinned.txt
	$(LOCK) --upgrade --extra fine-tuning $(BESIDE) --output-file locks/fine-tuning.txt
	$(LOCK) --upgrade --extra bench $(BESIDE) --output-file locks/bench.txt

clean: ## Remove build/ and the quick figures with their records
	rm -rf build paper_figures/quick paper_figures/smoke paper_figures/varied
