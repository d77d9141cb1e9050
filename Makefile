# The everyday commands. CMake does the building; pass it options as CMAKE_FLAGS='-DMORAINE_CUDA=OFF'.

MODEL ?=
PROMPT ?= Why is the sky blue? Answer in two sentences.
REAL_MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
ARCH ?= 90
DRIVER ?= 580
CMAKE_FLAGS ?=
FUZZ ?= $(patsubst fuzz/%_fuzzer.cpp,%,$(wildcard fuzz/*_fuzzer.cpp))
MINUTES ?= 10

# Unexpanded and through the environment, so that quotes and dollar signs in them stay text.
override MODEL := $(value MODEL)
override PROMPT := $(value PROMPT)
export MODEL PROMPT

VENV := .venv
PYTEST := $(VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile
# The sanitizers cannot cope with the address randomisation of newer kernels.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)
SANITIZED = LSAN_OPTIONS='suppressions="$(CURDIR)/cmake/not_leaks.txt":print_suppressions=0' \
	MORAINE_BIN=build-asan/moraine $(FIXED_ADDRESSES)
THREAD_SANITIZED = TSAN_OPTIONS=halt_on_error=1 MORAINE_BIN=build-tsan/moraine $(FIXED_ADDRESSES)
CLANG_FLAGS = -G Ninja -DMORAINE_CUDA=OFF -DMORAINE_BENCH=OFF -DCMAKE_CXX_COMPILER=clang++-19 \
	-DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld-19 -DCMAKE_MODULE_LINKER_FLAGS=-fuse-ld=lld-19
THREAD_E2E = $(addprefix tests/e2e/test_server_,chat.py fairness.py sharing.py shutdown.py waiting.py) \
	tests/e2e/test_several_models.py
QUICK_E2E = $(addprefix tests/e2e/test_,oracle.py cli.py server_chat.py server_openai.py server_anthropic.py server_ollama.py)
TARGETS = all
CXX_FILES = $(shell find . \( -path './build*' -o -path './.*' \) -prune -o -type f \
	\( -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu' \) -print)

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: build deb run check test test-bundle test-threads test-asan test-soak test-arm fuzz test-real bench gpu-bundle lint \
	lint-includes lint-format lint-python lint-pages lint-tidy lint-kernels page-tools format clean help configure build-all \
	build-asan build-tsan build-fuzz

build: configure ## Build build/moraine, and install nothing
	cmake --build build --target moraine

run: packages-build ## Set up the machine and its GPU, build, and answer PROMPT with MODEL or a small chat model
	cmake -S . -B build -G Ninja -DMORAINE_SET_UP_GPU=ON $(CMAKE_FLAGS)
	cmake --build build --target moraine
	@bash scripts/run.sh build "$$MODEL" "$$PROMPT"

deb: packages-build packages-deb ## Make build-release/moraine_*.deb, for every supported GPU and drivers from DRIVER
	cmake -S . -B build-release -G Ninja -DMORAINE_RELEASE=ON -DMORAINE_OLDEST_DRIVER=$(DRIVER) -DMORAINE_TESTS=OFF \
		-DMORAINE_BENCH=OFF $(CMAKE_FLAGS)
	cmake --build build-release --target package

check: packages-build $(VENV)/has-test ## Build without nvcc or the benchmarks, and run the quick tests
	cmake -S . -B build-check -G Ninja -DMORAINE_CUDA=OFF -DMORAINE_BENCH=OFF $(CMAKE_FLAGS)
	cmake --build build-check
	ctest --test-dir build-check --parallel 2 --output-on-failure --no-tests=error
	MORAINE_BIN=build-check/moraine $(PYTEST) $(QUICK_E2E)

test: build-all packages-deb $(VENV)/has-test ## Build and run every test
	ctest --test-dir build --parallel 2 --output-on-failure --no-tests=error
	$(PYTEST)

# Only the one program is taken from Prometheus's package, since installing that would start a server.
page-tools: packages-pages $(VENV)/has-test ## Install Chromium and promtool, without which some tests skip
	test -x $(VENV)/bin/promtool || { cd $(VENV) && apt-get download -q prometheus && dpkg-deb -x prometheus_*.deb deb && \
		mv deb/usr/bin/promtool bin && rm -r deb prometheus_*.deb; }

test-bundle: gpu-bundle $(VENV)/has-test ## Pack the GPU bundle, and run its script on the simulator
	MORAINE_BUNDLE=build/gpu-bundle.tar.xz $(PYTEST) --dist load tests/scripts/test_gpu_check.py

test-threads: TARGETS = moraine tiers_tests experts_tests threads_tests engine_tests
test-threads: build-tsan $(VENV)/has-test ## Run the stores, the team, the step loop and the server under ThreadSanitizer
	$(THREAD_SANITIZED) build-tsan/tiers_tests --gtest_brief=1
	$(THREAD_SANITIZED) build-tsan/experts_tests --gtest_brief=1
	$(THREAD_SANITIZED) build-tsan/threads_tests --gtest_brief=1 --gtest_filter='Team*'
	$(THREAD_SANITIZED) build-tsan/engine_tests --gtest_brief=1 --gtest_filter='StepLoop/*'
	$(THREAD_SANITIZED) $(PYTEST) $(THREAD_E2E)

test-asan: build-asan packages-deb $(VENV)/has-test ## Run the tests under AddressSanitizer and UndefinedBehaviorSanitizer
	$(SANITIZED) ctest --test-dir build-asan --parallel 2 --output-on-failure --no-tests=error
	$(SANITIZED) $(PYTEST) tests/e2e

test-soak: TARGETS = moraine
test-soak: build-asan $(VENV)/has-test ## Of those, run only the server's soak
	$(SANITIZED) $(VENV)/bin/python -m pytest -s tests/e2e/test_server_soak.py

test-arm: packages-build packages-arm ## Cross-build the CPU kernels for aarch64, and test them under qemu
	cmake -S . -B build-arm -G Ninja --toolchain cmake/aarch64.cmake -DMORAINE_CROSS_TESTS=ON -DMORAINE_PCH=OFF \
		-DMORAINE_WERROR=ON
	cmake --build build-arm
	ctest --test-dir build-arm --parallel 2 --output-on-failure --no-tests=error

fuzz: TARGETS = $(FUZZ:=_fuzzer)
fuzz: build-fuzz ## Run each of the fuzzers FUZZ for MINUTES
	for name in $(FUZZ); do $(SANITIZED) bash fuzz/run.sh $$name $(MINUTES) || exit; done

test-real: packages-build $(VENV)/has-torch build ## Download REAL_MODEL and compare with transformers
	MORAINE_REAL_MODEL='$(REAL_MODEL)' $(VENV)/bin/python -m pytest -s tests/e2e/test_real_model*.py

bench: build-all ## Run the kernel benchmarks
	@for program in build/*_bench; do "$$program" || exit; done

gpu-bundle: packages-build packages-bundle configure ## Pack the program and the GPU tests for sm_ARCH
	bash scripts/gpu_bundle.sh $(ARCH)

lint: lint-includes lint-format lint-python lint-pages lint-tidy ## Run every static check

lint-includes: packages-python
	python3 scripts/check_includes.py

lint-format: packages-lint
	@clang-format-19 --dry-run --Werror $(CXX_FILES)

lint-python: $(VENV)/has-lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

lint-pages: packages-pages
	NODE_PATH=/usr/share/nodejs eslint --format unix app/web

lint-tidy: packages-build packages-python packages-lint configure
	python3 scripts/tidy.py build $(if $(SINCE),--since $(SINCE) --minutes $(MINUTES))

lint-kernels: packages-build configure $(VENV)/has-kernels ## List each CUDA kernel's registers and loads, and fail on a spill
	cmake --build build --target moraine_cuda
	$(VENV)/bin/python scripts/kernel_report.py build

format: packages-lint $(VENV)/has-lint ## Format the C++ and Python sources
	@clang-format-19 -i $(CXX_FILES)
	$(VENV)/bin/ruff check --select I --fix
	$(VENV)/bin/ruff format

clean: ## Remove what was built
	rm -rf build build-* $(VENV) .mypy_cache .pytest_cache .ruff_cache

help: ## Show this list
	@sed -nE 's/^([a-z-]+):.*## /\1\t/p' Makefile | expand -t 14

configure:
	cmake -S . -B build -G Ninja $(CMAKE_FLAGS)

build-all: packages-build configure
	cmake --build build

build-asan: OPTIONS = -DMORAINE_SANITIZE=address
build-fuzz: OPTIONS = -DMORAINE_SANITIZE=address -DMORAINE_FUZZ=ON
build-tsan: OPTIONS = -DMORAINE_SANITIZE=thread
build-asan build-fuzz build-tsan: packages-build packages-sanitizers
	cmake -S . -B $@ $(CLANG_FLAGS) $(OPTIONS)
	cmake --build $@ --target $(TARGETS)

packages-%:
	@bash scripts/install_packages.sh $*

$(VENV)/has-%: requirements-%.txt requirements-test.txt
	@bash scripts/install_packages.sh python
	test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r $<
	@touch $@
