# The tests and `lowbeam check`, on the systems that .ci/run can only emulate or type-check.
name: platforms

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
        os: [macos-latest, windows-latest, ubuntu-24.04-arm]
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
      - name: Install a Vulkan device in software
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y libvulkan1 mesa-vulkan-drivers
      - run: rustup update stable && rustup default stable
      # These machines lack tools that .ci/run installs, so their tests may skip.
      - run: CI=false cargo test --workspace --no-fail-fast
      - run: cargo run -- devices
      - run: cargo run -- check --device cpu --deterministic
      - run: cargo run -- check --device wgpu
      - name: Check Core ML, which on a virtual Mac has no Neural Engine to use
        if: runner.os == 'macOS'
        run: cargo run -- check --device cpu --prefill-device ane
