# shellcheck shell=bash
# Where the build goes, and the installing of whatever a command lacks.

MATMULD_BUILD=$(realpath -m "${MATMULD_BUILD:-build}")
export MATMULD_BUILD
build=$MATMULD_BUILD
python=${MATMULD_PYTHON:-$PWD/.venv/bin/python}

say() {
    printf 'dev: %s\n' "$*" >&2
}

die() {
    say "$@"
    exit 1
}

# A bundle comes built, and installs nothing.
in_bundle() {
    [[ -d $build/lib/host ]]
}

need_packages() {
    in_bundle && return
    if ! command -v apt-get >/dev/null; then
        say "this is not Debian or Ubuntu, so it is up to you to have the likes of: $*"
        return
    fi
    local package missing=() as_root=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | sort | head -n 1) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        command -v sudo >/dev/null || die "packages are missing; as root, run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    say "installing with apt-get: ${missing[*]}"
    "${as_root[@]}" apt-get -qq update || say "apt-get update failed; trying the lists that it has"
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
    # Debian starts the servers that it installs, but the tests run their own.
    for package in "${missing[@]}"; do
        [[ -d /run/systemd/system && $package =~ ^(haproxy|prometheus)$ ]] || continue
        "${as_root[@]}" systemctl --quiet disable --now "$package"
    done
}

# Makes .venv/ satisfy a requirements file. Further arguments are for pip.
need_python() {
    [[ -z ${MATMULD_PYTHON:-} ]] || return 0
    local installed=.venv/installed-${1//\//-}
    cmp -s "$1" "$installed" && return
    need_packages python3 python3-venv ca-certificates
    say "installing the Python packages of $1 into .venv/"
    [[ -x .venv/bin/pip ]] || python3 -m venv .venv
    "$python" -m pip install --quiet --disable-pip-version-check -r "$@"
    cp "$1" "$installed"
}

# The project's files that match any of these patterns, each ended by a NUL. Hidden folders, caches and
# build folders are left out.
project_files() {
    local pattern names=()
    for pattern; do names+=(-o -name "$pattern"); done
    find . \( -path './.?*' ! -path './.ci*' ! -path './.clang-*' -o -path './build*' -o -name __pycache__ \
        -o -name '*.egg-info' \) -prune -o -type f \( "${names[@]:1}" \) -printf '%P\0' | sort -z
}
