# Builds the command and the wheel for each system, and tries both. They are kept as artifacts; nothing is published.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        # The oldest images, since a binary needs the C library that it was built with.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup update stable && rustup default stable
      - name: Build and try the command
        run: |
          cargo install --locked --path crates/cli --root lowbeam --no-track
          lowbeam/bin/lowbeam check --device cpu
          mkdir dist lowbeam/completions
          for shell in bash zsh fish powershell; do
            lowbeam/bin/lowbeam completions $shell > lowbeam/completions/lowbeam.$shell
          done
          cp LICENSE README.md lowbeam
          tar czf "dist/lowbeam-$RUNNER_OS-$RUNNER_ARCH.tar.gz" lowbeam
          rm -r lowbeam
      - name: Build the wheel
        uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist
          manylinux: 2_28
      - name: Try the wheel
        run: |
          python -m pip install dist/*.whl -r crates/python/tests/package/requirements.txt
          python -m pytest crates/python/tests/package
      - uses: actions/upload-artifact@v4
        with:
          name: lowbeam-${{ runner.os }}-${{ runner.arch }}
          path: dist
