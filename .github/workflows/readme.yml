# The README's commands, on machines that nobody has prepared.
name: README

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  stock:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: make demo
      - run: make test

  with-apparmor-fix:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: pipx install .
      - run: immure doctor --fix apparmor --yes
      - run: immure run --isolation container -- git status
      - run: make test

  docker:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: With Docker's defaults
        run: docker run --rm --init -v "$PWD:/immure" -w /immure python:3.12 make demo test
      - name: With immure's profiles
        run: |
          sudo apparmor_parser -r src/immure/walls/docker/immure-docker
          docker run --rm --init -v "$PWD:/immure" -w /immure --user nobody -e HOME=/tmp/home \
            --security-opt seccomp=src/immure/walls/docker/immure-seccomp.json \
            --security-opt apparmor=immure-docker --security-opt systempaths=unconfined \
            python:3.12 .venv/bin/immure doctor
