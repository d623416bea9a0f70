name: CI

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "47 1 * * *"

permissions:
  contents: read

concurrency:
  group: ci-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  cpu:
    name: ${{ matrix.part }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        part: [lint, tritons, tests]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Keep the downloads
        uses: actions/cache@v4
        with:
          path: ~/.cache/uv
          key: uv-${{ matrix.part }}-${{ hashFiles('pyproject.toml', 'scripts/setup', 'tests/plugins/*/requirements.txt') }}
      # An entry of these is named by its source and its compiler, so a stale one is never used.
      - name: Keep the compiled kernels
        if: matrix.part != 'lint'
        uses: actions/cache@v4
        with:
          path: |
            ~/.triton/cache
            ~/.cache/atom-backend
          key: kernels-${{ matrix.part }}-${{ hashFiles('atom_backend/kernels/**', 'atom_backend/ops/**', 'scripts/setup') }}
          restore-keys: kernels-${{ matrix.part }}-
      - run: .ci/run ${{ github.event_name == 'schedule' && '--full' || '' }} ${{ matrix.part }}
        env:
          PIP_NO_CACHE_DIR: "1" # torch leaves no room for a second copy
