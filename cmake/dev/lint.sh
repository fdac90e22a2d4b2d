# shellcheck shell=bash disable=SC2154
# Every linter runs, whatever the ones before it found. The clang tools are pinned to one version, which Debian
# 12 and Ubuntu 24.04 both have, because other versions format differently.

clang_format() {
    project_files '*.c' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format-14 "$@"
}

# Reads each C file that this build compiles. Version 14 cannot parse CUDA 13's device code.
clang_tidy() {
    local file
    project_files '*.c' | while IFS= read -r -d '' file; do
        if grep -qF "\"file\": \"$PWD/$file\"" "$build/compile_commands.json"; then printf '%s\0' "$file"; fi
    done | xargs -0 -n 4 -P "$(nproc)" clang-tidy-14 --quiet -p "$build" \
        --extra-arg=-Wno-unknown-warning-option --extra-arg=-fno-caret-diagnostics
}

shell_check() {
    project_files dev run '*.sh' '*.postinst' '*.prerm' '*.postrm' | xargs -0 shellcheck --external-sources
}

check() {
    say "$1"
    "${@:2}" || failed+=("$1")
}

dev_lint() {
    local failed=()
    need_packages clang-format-14 clang-tidy-14 shellcheck
    need_python tests/requirements.txt
    configure_plain
    if [[ ${1:-} == --fix ]]; then
        clang_format -i
        "$python" -m ruff check --quiet --fix --exit-zero
        "$python" -m ruff format --quiet
    fi
    check clang-format clang_format --dry-run --Werror
    check clang-tidy clang_tidy
    check "ruff check" "$python" -m ruff check --quiet
    check "ruff format" "$python" -m ruff format --quiet --check
    check mypy "$python" -m mypy .
    check shellcheck shell_check
    ((${#failed[@]} == 0)) || die "these found faults: ${failed[*]}"
    say "lint is clean"
}
