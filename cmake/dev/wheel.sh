#!/usr/bin/env bash
# usage: wheel.sh PYTHON SOURCE FOLDER [PIP_OPTION]...
# Builds a wheel of SOURCE, a path or a git URL, with the daemon's libraries inside but for NVIDIA's.
set -euo pipefail
python=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
PATH=$(dirname "$python"):$PATH
"$python" -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$scratch" "${@:4}" "$2"
"$python" -m auditwheel repair --exclude 'libcublas*' --wheel-dir "$scratch/whole" "$scratch"/*.whl \
    2>"$scratch/log" || { cat "$scratch/log" >&2 && false; }

# Each library's licence goes with it. auditwheel has put a hash in its name, before ".so".
"$python" -m wheel unpack --dest "$scratch/files" "$scratch"/whole/*.whl >/dev/null
licences=$(echo "$scratch"/files/*/*.dist-info)/licenses
mkdir -p "$licences"
cp -L /usr/share/common-licenses/{Apache-2.0,GPL-2,GPL-3,LGPL-2.1,LGPL-3} "$licences"
for library in "$scratch"/files/*/matmuld.libs/*; do
    owner=$(dpkg --search "*/$(basename "$library" | sed -E 's/-[0-9a-f]{8}\.so/.so/')")
    cp "/usr/share/doc/${owner%%:*}/copyright" "$licences/${owner%%:*}"
done
"$python" -m wheel pack --dest-dir "$3" "$scratch"/files/* >/dev/null
