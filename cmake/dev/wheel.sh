#!/usr/bin/env bash
# usage: wheel.sh PYTHON SOURCE FOLDER [PIP_OPTION]...
# Builds a wheel of SOURCE, a path or a git URL, with the daemon's libraries inside but for NVIDIA's.
set -euo pipefail
python=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
PATH=$(dirname "$python"):$PATH
"$python" -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$scratch" "${@:4}" "$2"
"$python" -m auditwheel repair --exclude 'libcublas*' --wheel-dir "$3" "$scratch"/*.whl 2>"$scratch/log" ||
    { cat "$scratch/log" >&2 && false; }
