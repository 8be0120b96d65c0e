# For whoever hosts the project. The full set of checks is `.ci/run`.
name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      ORT_DISABLE_TELEMETRY: "1"
    steps:
      # Stored modules carry hashes of their own bytes.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python dev.py example
      - name: Make sure that the tests will use MPS
        if: runner.os == 'macOS'
        run: .venv/bin/python -c "import torch; print(torch.ones(2, device='mps') * 2)"
      - run: python dev.py test
