name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # .ci/run installs Debian's packages.
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      # The install tests clone the checkout, which belongs to a user outside the container.
      - run: git config --global --add safe.directory '*'
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: _site

  workflows:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: docker://rhysd/actionlint:1.7.12
