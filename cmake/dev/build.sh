# shellcheck shell=bash disable=SC2154
# The builds: the plain one, and its checked variants in folders below it.

build_packages=(build-essential cmake ninja-build pkgconf libuv1-dev libjansson-dev libmicrohttpd-dev
    libsystemd-dev libsqlite3-dev libxxhash-dev libcmocka-dev python3-dev)

configure() {
    local folder=$1 generator=()
    [[ -e $folder/CMakeCache.txt ]] || generator=(-G Ninja)
    cmake -S . -B "$folder" "${generator[@]}" --log-level=NOTICE "${@:2}" >/dev/null
}

configure_plain() {
    need_packages "${build_packages[@]}"
    configure "$build" ${MATMULD_WERROR:+"-DMATMULD_WERROR=$MATMULD_WERROR"} "$@"
}

has_cuda_module() {
    [[ -e $build/lib/matmuld/cuda.so ]]
}

dev_build() {
    in_bundle && return
    configure_plain "$@"
    say "building in $build"
    cmake --build "$build" --parallel "$(nproc)"
    has_cuda_module || say "built without the CUDA module, so only --backend cpu works; to add it, install the" \
        "CUDA 13 toolkit, put its nvcc on PATH and build again (docs/install.md)"
}

build_variant() {
    local options=(-DMATMULD_CUDA=OFF -DCMAKE_BUILD_TYPE=Debug "-DCMAKE_C_FLAGS_DEBUG=-O2 -g1") target=all
    case $1 in
    asan) options+=("-DMATMULD_SANITIZE=address,undefined") ;;
    tsan) options+=(-DMATMULD_SANITIZE=thread) ;;
    fuzz)
        options+=("-DMATMULD_SANITIZE=address,undefined" -DMATMULD_FUZZ=ON -DCMAKE_C_COMPILER=clang-14)
        target=fuzzers
        ;;
    esac
    say "building in $build/$1"
    configure "$build/$1" "${options[@]}"
    cmake --build "$build/$1" --parallel "$(nproc)" --target $target -- --quiet
}
