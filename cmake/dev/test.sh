# shellcheck shell=bash disable=SC2154
# Runs the tests on each build, and counts them all in one last line.

test_packages=(git procps systemd man-db strace socat haproxy prometheus libb64-0d)
fuzz_packages=(clang-14 libclang-rt-14-dev)

# Sanitizers older than LLVM 18's crash at random with as much address randomisation as Ubuntu 24.04 has. A
# container may forbid turning it off.
with_fixed_addresses() {
    if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi
}

# Leaves the verdict to the report, so that one failing run does not hide the others.
run_pytest() {
    local name=$1 folder=$2 workers launcher=()
    [[ $folder == "$build" ]] || launcher=(with_fixed_addresses)
    workers=$(($(nproc) < 4 ? $(nproc) + 1 : 4))
    say "testing: $name"
    reports+=("$build/reports/$name.xml")
    MATMULD_BUILD=$folder "${launcher[@]}" "$python" -m pytest --quiet --numprocesses "$workers" \
        --dist loadfile --junit-xml "$build/reports/$name.xml" "${@:3}" || status=1
}

# PyPI's PyTorch brings gigabytes of CUDA with it, so tests with "torch" in their name use conda-forge's CPU build
# where that can be had. Elsewhere they run if the main Python has PyTorch, and are skipped if not.
torch_folder=$PWD/.venv/torch

need_torch() {
    [[ -z ${MATMULD_PYTHON:-} ]] && command -v micromamba >/dev/null || return 1
    cmp -s tests/requirements.txt "$torch_folder/installed" && return
    say "installing PyTorch for the CPU from conda-forge into .venv/torch/"
    rm -rf "$torch_folder"
    micromamba create -q -y -p "$torch_folder" -c conda-forge python=3.12 'pytorch=*=cpu_generic*' pip >/dev/null &&
        "$torch_folder/bin/python" -m pip install --quiet --no-compile --root-user-action ignore \
            transformers -r tests/requirements.txt &&
        cp tests/requirements.txt "$torch_folder/installed"
}

dev_test() {
    local reports=() status=0 variant
    rm -rf "$build/reports"
    need_packages "${build_packages[@]}" "${test_packages[@]}" "${fuzz_packages[@]}"
    need_python tests/requirements.txt
    need_python tests/requirements-integrations.txt
    need_python tests/requirements-perf-analyzer.txt --no-deps --upgrade --target .venv/perf_analyzer
    dev_build
    if (($# == 0)) && need_torch; then
        run_pytest plain "$build" --ignore-glob '*torch*' -k "not torch"
        python=$torch_folder/bin/python run_pytest torch "$build" --numprocesses 0 -k torch --ignore tests/integrations
    else
        run_pytest plain "$build" "$@"
    fi
    if (($# == 0)) && ! in_bundle; then
        for variant in asan tsan; do
            build_variant $variant
            run_pytest $variant "$build/$variant" --backend cpu -m "not plain_build"
        done
        build_variant fuzz
        run_pytest fuzz "$build/fuzz" tests/fuzz/run_fuzzers.py
    fi
    "$python" cmake/dev/tally.py "${reports[@]}"
    return $status
}

dev_fuzz() {
    local seconds=${1:-600} names="${*:2}"
    need_packages "${build_packages[@]}" "${fuzz_packages[@]}"
    need_python tests/requirements.txt
    build_variant fuzz
    MATMULD_BUILD=$build/fuzz MATMULD_FUZZ_SECONDS=$seconds with_fixed_addresses "$python" -m pytest --verbose \
        --timeout 0 --numprocesses "$(nproc)" tests/fuzz/run_fuzzers.py -k "${names// / or }"
}
