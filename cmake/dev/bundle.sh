# shellcheck shell=bash disable=SC2154
# Makes a folder that runs the tests and benchmarks on a GPU host with no development packages.
#
#   bin/ lib/ tests/   the build, stripped      source/   the project's files
#   lib/host/          the libraries they need  models/   real weights, cut down (with --models)

bundle_limit_mib=40
# What a GPU host has of its own.
host_libraries='^(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|gcc_s|stdc\+\+|cu[a-z]*|cublasLt|nv[A-Za-z-]*))\.so'

elf_files() {
    local file magic
    find "$@" -name CMakeFiles -prune -o -type f ! -name "*.o" -print0 | while IFS= read -r -d '' file; do
        if LC_ALL=C read -r -n 4 magic <"$file" && [[ $magic == $'\x7fELF' ]]; then printf '%s\n' "$file"; fi
    done
}

# Copies one program or library, and the libraries that it needs.
bundle_binary() {
    local file=$1 copy=$bundle/${1#"$build"/} name path needs lib
    needs=$(ldd "$file" | awk '$2 == "=>" && $3 ~ /^\// { print $1, $3 }')
    # OpenBLAS alone is nearly the size limit, and only the CPU benchmark compares against it.
    [[ $needs != *libopenblas* ]] || return 0
    mkdir -p "${copy%/*}"
    strip -o "$copy" "$file"
    # An RPATH, unlike a RUNPATH, also finds what those libraries need in their turn.
    lib=\$ORIGIN/$(realpath -m --relative-to "${copy%/*}" "$bundle/lib")
    patchelf --force-rpath --set-rpath "$lib:$lib/host" "$copy"
    while read -r name path; do
        [[ -z $name || $name =~ $host_libraries || $path == "$build"/* || -e $bundle/lib/host/$name ]] ||
            cp "$path" "$bundle/lib/host/$name"
    done <<<"$needs"
}

dev_bundle() {
    local bundle=$build/bundle file size_mib
    need_packages patchelf
    dev_build
    rm -rf "$bundle"
    mkdir -p "$bundle/lib/host" "$bundle/source"
    while read -r file; do bundle_binary "$file"; done < <(elf_files "$build"/{bin,lib,tests})
    find "$build/lib" -maxdepth 1 -type l -exec cp -P -t "$bundle/lib" {} +
    [[ ! -d $build/lib/python ]] || cp -t "$bundle/lib/python/matmuld" "$build"/lib/python/matmuld/*.py
    project_files '*' | xargs -0 cp --parents -t "$bundle/source"
    install -m 755 cmake/dev/bundle_entry.sh "$bundle/dev"
    size_mib=$(du -sm --apparent-size "$bundle" | cut -f 1)
    ((size_mib < bundle_limit_mib)) || die "the bundle must be under $bundle_limit_mib MiB, but is $size_mib"
    if [[ ${1:-} == --models ]]; then
        need_python tests/requirements.txt
        PYTHONPATH=tests "$python" -m harness.cut_models "$bundle/models"
    fi
    say "$bundle holds $(du -sm --apparent-size "$bundle" | cut -f 1) MiB; copy it to the host, and there run" \
        "its dev script with demo, test, bench or soak"
}
