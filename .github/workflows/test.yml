name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - name: Qt's libraries and a CPU build of PyTorch
        if: runner.os == 'Linux'
        run: |
          bash scripts/install-linux-libraries.sh
          pip install torch --index-url https://download.pytorch.org/whl/cpu
      - name: OpenGL in software
        if: runner.os == 'Windows'
        uses: pyvista/setup-headless-display-action@v4
      - run: pip install -e ".[test,lint]"
      - run: python -m pytest -n 2
      - name: Style, types and import layers
        if: runner.os == 'Linux'
        run: ruff check . && ruff format --check . && mypy && lint-imports
