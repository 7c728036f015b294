#!/usr/bin/env bash
# Sets everything up in .venv: Unsloth where there is an NVIDIA GPU, and a CPU build of torch where there is none.
set -euo pipefail
cd "$(dirname "$0")"

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "GRPO Kit needs Python 3.11 or later. Name one, as in: PYTHON=python3.12 ./setup.sh" >&2
  exit 1
fi
[ -x .venv/bin/python ] || "$python" -m venv .venv
install() { .venv/bin/python -m pip install --quiet "$@" >&2; }

extras=notebooks,test
if nvidia-smi >/dev/null 2>&1; then
  extras+=,gpu
elif [ "$(uname)" = Linux ] && ! .venv/bin/python -m pip show --quiet torch 2>/dev/null; then
  # On Linux, plain `torch` is a CUDA build of several gigabytes.
  cpu_torch=torch==2.13.0+cpu
  install --no-deps "$cpu_torch" 2>/dev/null ||
    install --no-deps --index-url https://download.pytorch.org/whl/cpu "$cpu_torch"
fi
echo "Installing into .venv; the first time takes a few minutes." >&2
# uv is ten times as fast, but reads none of pip's settings, so pip remains for where it fails.
{ install uv && .venv/bin/uv pip install --quiet --python .venv/bin/python --editable ".[$extras]"; } ||
  install --editable ".[$extras]"
# Unsloth brings an xformers that is built for another torch, and does without it.
[[ $extras != *gpu ]] || .venv/bin/python -m pip uninstall --quiet --yes xformers >&2
echo "Ready. To use plain \`python -m kit\`, run: source .venv/bin/activate" >&2
