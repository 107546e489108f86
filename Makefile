PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
EXTRAS := $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),[cuda],)
KERNELS := $(wildcard cuda/*.h cuda/cpu/* cuda/gpu/*)
CXX_SOURCES := $(KERNELS) $(wildcard tests/*/*.h tests/*/*.cpp)

.PHONY: install demo flink test test-flink test-docker lint format bench gpu-check clean

install: .venv/.built

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) setuptools --editable ".$(EXTRAS)"
	touch $@ .venv/.built

.venv/.built: setup.py $(KERNELS) | .venv/.installed
	@test $@ -nt "$$(ls -t $^ | head -1)" || $(BIN)/python setup.py --quiet build_ext --inplace
	@touch $@

.venv/.dev: .venv/.installed
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps torchrec
	touch $@
.venv/.dev: requirements-dev.txt

demo: install
	$(BIN)/gpuemb demo

test: install .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m "not flink"

# PyFlink has an environment of its own, because its pins clash with gpuemb's.
flink: .venv-flink/.installed

.venv-flink/.installed:
	$(PYTHON) -m venv .venv-flink
	.venv-flink/bin/pip install --quiet apache-flink==2.3.0
	touch $@

test-flink: install .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet -rs -m flink tests/joiner tests/online tests/ecosystem/test_compose_locally.py

# conda-forge's prometheus lacks promtool, so that is unpacked from Debian's, which needs no root.
TOOLS := $(CURDIR)/build/tools
CONDA ?= micromamba

$(TOOLS)/conda/bin/docker-compose:
	$(CONDA) create --yes --quiet --prefix $(TOOLS)/conda --channel conda-forge docker-compose

$(TOOLS)/usr/bin/promtool:
	mkdir -p $(TOOLS)
	cd $(TOOLS) && apt-get download $$(apt-cache pkgnames promtool | grep -x promtool || echo prometheus)
	cd $(TOOLS) && dpkg-deb --extract prom*.deb . && rm prom*.deb

unless_on_path = $(if $(shell command -v $(notdir $1)),,$(TOOLS)/$1)

test-docker: install .venv/.dev $(call unless_on_path,conda/bin/docker-compose) $(call unless_on_path,usr/bin/promtool)
	PATH="$$PATH:$(TOOLS)/conda/bin:$(TOOLS)/usr/bin" $(BIN)/pytest --quiet -rs tests/ecosystem/test_docker_files.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: .venv/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

bench: install .venv/.dev
	$(BIN)/python -m benchmarks

# Offline, with the Python that is already there. PART chooses among the parts; the default is all.
gpu-check:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m benchmarks.gpu_check $(PART)

clean:
	rm -rf .venv .venv-flink build gpuemb.egg-info gpuemb/kernels/*.so
