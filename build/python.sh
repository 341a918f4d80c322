#!/bin/sh
# Runs Python in the project's .venv, which is first made from any working
# Python 3.12 or later. This is shell because the machine may have none.
set -eu
cd "$(dirname "$0")/.."
unset PYTHONPATH PYTHONHOME

# A name on the PATH proves nothing: it may be a version manager's shim.
works() {
  "$1" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 12))' \
    >/dev/null 2>&1
}

find_python() {
  for python in python3.12 python3.13 python3.14 python3 python \
    /usr/bin/python3.1[2-9] /usr/local/bin/python3.1[2-9] \
    "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.1[2-9]*/bin/python3 \
    .python/bin/python3 .python/*/bin/python3; do
    if works "$python"; then return 0; fi
  done
  return 1
}

provision_python() {
  for tool in uv micromamba mamba conda; do
    command -v $tool >/dev/null || continue
    echo "==> Installing Python 3.12 in .python with $tool" >&2
    rm -rf .python
    case $tool in
      uv) uv python install --no-bin --install-dir .python 3.12 ;;
      *) $tool create -qy -p "$PWD/.python" -c conda-forge python=3.12 ;;
    esac >&2 && find_python && return 0
  done
  return 1
}

fail() {
  echo "error: JAX needs Python 3.12 or later, with its venv module. $1" >&2
  exit 1
}

python=${PYTHON:-}
made_from=$(cat .venv/made-from 2>/dev/null || true)
if [ -z "$made_from" ] || [ "${python:-$made_from}" != "$made_from" ] ||
  [ ! -x .venv/bin/python ]; then
  if [ -n "$python" ]; then
    works "$python" ||
      fail "PYTHON=$python is not one. Correct it, or unset it to search."
  else
    find_python || provision_python ||
      fail "None was found. Install one, or install uv or conda so that the
build can fetch one, or name one: make PYTHON=/path/to/python3.12"
  fi
  echo "==> Making .venv with $python" >&2
  "$python" -m venv --clear .venv
  printf '%s\n' "$python" >.venv/made-from
fi
exec .venv/bin/python "$@"
