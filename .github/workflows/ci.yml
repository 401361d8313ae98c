name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    env:
      PIP_NO_CACHE_DIR: "1" # a second copy of each download would only fill the disk
      # Optional: an index with torch's CPU builds, which pip then prefers to the CUDA build of the same version.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Make room for torch's CUDA build, TensorFlow and two JAXes
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Use GCC 12, since warnings are errors and differ between versions
        run: |
          sudo apt-get update
          sudo apt-get install --yes gcc-12
          sudo ln -sf /usr/bin/gcc-12 /usr/local/bin/gcc
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x"
          check-latest: true
      - name: Give .ci/newest the newest Python
        run: python -m venv .venv-newest/jax
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash .ci/run

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint requirements-dev.txt build
      - run: python -m build --sdist
      - uses: actions/upload-artifact@v7
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  wheels:
    if: github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install "cibuildwheel==4.4.*"
      - run: python -m cibuildwheel
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
          if-no-files-found: error
