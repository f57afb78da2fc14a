name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  PIP_NO_CACHE_DIR: "1" # a cache would hold torch's wheels a second time

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 70
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test-oldest] # each has its own torch, so each gets its own disk
    steps:
      # The tests compile the CUDA kernels with the NVRTC that those libraries bring.
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: ${{ matrix.command }}

  across-pythons:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install . scikit-learn && python tests/across_pythons.py save certificates
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - run: pip install . scikit-learn && python tests/across_pythons.py open certificates
