BIN := .venv/bin
INSTALL_ENVIRONMENT := bash scripts/install-environment
PEERS_DIRECTORY := tools/bench/peers
# CI adds the optional extras: make test EXTRAS=dev,tflite,tensorflow
EXTRAS ?= dev
# Many tests block on subprocesses, so three workers saturate two cores.
PYTEST := $(BIN)/python -m pytest --numprocesses 3 --dist worksteal
COMPILE_CONSTRAINTS := $(BIN)/uv pip compile --quiet --system-certs --upgrade --python $(BIN)/python --no-header --no-annotate

# uv installs no bytecode, so without a cache every process would compile the libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-slow schedules chaos arm wear peers lint starter stubs constraints

setup:
	@$(INSTALL_ENVIRONMENT) .venv --constraint constraints.txt --editable ".[all,$(EXTRAS)]"
	@$(BIN)/blockhfl compile

demo: setup
	$(BIN)/blockhfl demo $(ARGS)

test: setup
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

schedules: setup
	$(BIN)/python -m tests.schedules $(ARGS)

chaos: setup
	$(BIN)/python -m tests.chaos $(ARGS)

.tools/arm/python: tests/arm/install .python-version pyproject.toml constraints.txt | setup
	bash tests/arm/install

# With CI set, a missing program fails the test instead of skipping it.
arm: .tools/arm/python
	CI=true $(BIN)/python -m pytest tests/arm/checks.py --verbose $(ARGS)

wear: setup
	$(BIN)/python -m tests.wear $(ARGS)

# The benchmark peers have a separate environment, because Flower requires older libraries than Block-HFL.
# The import detects incompatible pins, and writes the bytecode so that no benchmark times its compilation.
peers:
	@$(INSTALL_ENVIRONMENT) .tools/peers --requirement $(PEERS_DIRECTORY)/requirements.txt \
		--constraint $(PEERS_DIRECTORY)/constraints.txt
	FLWR_TELEMETRY_ENABLED=0 TF_CPP_MIN_LOG_LEVEL=3 .tools/peers/bin/python -P -c \
		'import dpkt, flwr.client, flwr.server, keras, nfstream, pandas, pyarrow, tensorflow'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

starter: setup
	$(BIN)/python -m tools.starter
	$(BIN)/python -m tools.starter.reference

stubs: setup
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. wire/rpc/gateway.proto

constraints: setup
	$(COMPILE_CONSTRAINTS) --universal --all-extras --output-file constraints.txt pyproject.toml
	$(COMPILE_CONSTRAINTS) --output-file $(PEERS_DIRECTORY)/constraints.txt $(PEERS_DIRECTORY)/requirements.txt
