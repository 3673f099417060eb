name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # Debian 12 has the libclang that `rdma-sys` needs, and the guest's kernel.
    container:
      image: rust:1.95-bookworm
      # Some tests read another process's memory, or make namespaces.
      options: --privileged
    strategy:
      fail-fast: false
      matrix:
        include:
          - parts: lint host verbs release dlopen instructions
            bindings: verbs
          - parts: verbs packages
            bindings: verbs-dlopen
    env:
      SLOW: 1
      BINDINGS: ${{ matrix.bindings }}
    steps:
      - uses: actions/checkout@v4
        with:
          # The part `release` builds the released commits.
          fetch-depth: 0
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - run: scripts/test ${{ matrix.parts }}
