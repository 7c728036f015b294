# After the first push to a repository or a fork, every notebook installs from it and the README has its badges.
name: Stamp

on:
  push:
    branches: [main, master]
  workflow_dispatch:

permissions:
  contents: write

concurrency: stamp

jobs:
  stamp:
    # Colab could not install from a private repository.
    if: ${{ !github.event.repository.private && github.ref_name == github.event.repository.default_branch }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/stamp "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$GITHUB_REF_NAME"
