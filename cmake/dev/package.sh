# shellcheck shell=bash disable=SC2154
# Makes a Debian package of what `cmake --install` gives.

# The CUDA libraries are left out: they are optional, and come from NVIDIA under many names.
package_depends() {
    local scratch=$1-shlibdeps
    mkdir -p "$scratch/debian"
    touch "$scratch/debian/control"
    (cd "$scratch" && dpkg-shlibdeps -O --ignore-missing-info --warnings=0 \
        "$1"/usr/bin/* "$1"/usr/lib/libmatmuld.so) | sed 's/^shlibs:Depends=//'
}

# Leaves the package in the folder given.
make_deb() {
    local root=$1/package version architecture script
    umask 022
    rm -rf "$root"
    DESTDIR=$root cmake --install "$build" --prefix /usr --strip >/dev/null
    gzip -9n "$root"/usr/share/man/man*/*
    version=$(sed -n 's/^CMAKE_PROJECT_VERSION:STATIC=//p' "$build/CMakeCache.txt")
    architecture=$(dpkg --print-architecture)

    mkdir "$root/DEBIAN"
    cat >"$root/DEBIAN/control" <<END
Package: matmuld
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-matmuld maintainers} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk --apparent-size "$root" | cut -f 1)
Depends: $(package_depends "$root"), libstdc++6, systemd | systemd-sysusers
Section: math
Priority: optional
Description: matrix products from one GPU for every process on the machine
 The daemon, its systemd units, the matmulctl tool, and the C library with its
 header. The CUDA backend also needs NVIDIA's driver and cuBLAS 13.
END
    echo /etc/matmuld/matmuld.json >"$root/DEBIAN/conffiles"
    echo "activate-noawait ldconfig" >"$root/DEBIAN/triggers"
    for script in postinst prerm postrm; do install -m 755 "cmake/deb/matmuld.$script" "$root/DEBIAN/$script"; done
    dpkg-deb --root-owner-group --build "$root" "$1/matmuld_${version}_$architecture.deb" >/dev/null
    say "made $1/matmuld_${version}_$architecture.deb"
}

dev_package() {
    need_packages dpkg-dev
    dev_build
    make_deb "$build"
    need_python tests/requirements.txt
    bash cmake/dev/wheel.sh "$python" . "$build"
    say "made" "$build"/matmuld-*.whl
}
