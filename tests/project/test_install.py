"""What a user gets from `cmake --install` and from the .deb, used from outside the checkout."""

import re
import shlex

import numpy as np
import pytest

from harness import BUILD, MATMULCTL, MATMULD, ROOT, Daemon, need, run
from harness.systemd import install

pytestmark = pytest.mark.plain_build

B = np.array([[1, 0, 0, 0], [1, 1, 1, 1], [0, 0, 0.5, -1]], np.float16)
PRINTED = "1\n10\n-2.5\n"


def output(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed in one place and then moved, so that a path fixed at build or install time shows."""
    folder = tmp_path_factory.mktemp("install")
    install(folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def example(prefix, tmp_path):
    """The program in the library's man page."""
    page = (prefix / "share/man/man3/libmatmuld.3").read_text()
    source = tmp_path / "example.c"
    source.write_text(page.split(".EX\n")[1].split(".EE\n")[0].replace("\\e", "\\"))
    return source


def assert_multiplies(program, prefix):
    with Daemon({"b": B}, binary=prefix / "bin/matmuld") as daemon:
        assert output(program, env={"MATMULD_SOCKET": daemon.socket}) == PRINTED
        output(prefix / "bin/matmulctl", "health", env={"MATMULD_SOCKET": daemon.socket})


def build_with_pkg_config(example, prefix):
    flags = output(
        need("pkg-config"), "--cflags", "--libs", "matmuld", env={"PKG_CONFIG_PATH": prefix / "lib/pkgconfig"}
    )
    program = example.with_suffix("")
    output("cc", "-Wall", "-Werror", example, "-o", program, *shlex.split(flags), f"-Wl,-rpath,{prefix}/lib")
    return program


def test_a_program_built_with_pkg_config_multiplies(prefix, example):
    assert_multiplies(build_with_pkg_config(example, prefix), prefix)


def test_a_program_built_with_cmake_multiplies(prefix, example, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\n"
        "project(example C)\n"
        "find_package(matmuld 0.1 REQUIRED)\n"
        "add_executable(example example.c)\n"
        "target_link_libraries(example matmuld::matmuld)\n"
    )
    output("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path / "build")
    assert_multiplies(tmp_path / "build/example", prefix)


def test_nothing_installed_loads_from_the_build(prefix):
    for file in [*prefix.glob("bin/*"), *prefix.glob("lib/**/*.so")]:
        assert str(BUILD) not in output("ldd", file)


def test_a_second_install_keeps_the_operators_config(tmp_path):
    install("/usr/local", tmp_path)
    config = tmp_path / "etc/matmuld/matmuld.json"
    output(MATMULD, "--config", config, "--backend", "cpu", "--check")
    config.write_text("{}")
    install("/usr/local", tmp_path)
    assert config.read_text() == "{}"


@pytest.mark.parametrize(("page", "program"), [("man8/matmuld.8", MATMULD), ("man1/matmulctl.1", MATMULCTL)])
def test_a_man_page_has_every_flag_of_its_program(prefix, page, program):
    plain = ["--warnings", "--nh", "--nj", "--local-file"]
    shown = run(need("man"), *plain, prefix / "share/man" / page, env={"LC_ALL": "C", "MANWIDTH": 80})
    assert (shown.returncode, shown.stderr) == (0, "")
    flags = set(re.findall(r"--[a-z][a-z-]+", output(program, "--help")))
    assert flags
    assert flags - set(re.findall(r"--[a-z][a-z-]+", shown.stdout)) == set()


def test_the_man_pages_quote_the_programs(prefix):
    assert "\\-\\-heights M" in (prefix / "share/man/man1/matmulctl.1").read_text()
    assert output(MATMULD, "--reference", "man") in (prefix / "share/man/man8/matmuld.8").read_text()


def test_the_deb_holds_a_working_install(example, tmp_path):
    need("dpkg-shlibdeps")
    script = 'source cmake/dev/setup.sh; source cmake/dev/package.sh; make_deb "$0"'
    env = {"MATMULD_BUILD": BUILD, "DPKG_DEB_COMPRESSOR_TYPE": "none"}
    output("bash", "-euo", "pipefail", "-c", script, tmp_path, cwd=ROOT, env=env)
    (deb,) = tmp_path.glob("matmuld_*.deb")
    depends = output("dpkg-deb", "--field", deb, "Depends")
    assert "libuv1" in depends
    assert "cublas" not in depends

    root = tmp_path / "root"
    output("dpkg-deb", "--raw-extract", deb, root)
    for path in (root / "DEBIAN/conffiles").read_text().split():
        assert (root / path.lstrip("/")).is_file()
    assert (
        '"/usr/bin/matmuld" --config "/etc/matmuld/'
        in (root / "usr/lib/systemd/system/matmuld.service").read_text()
    )
    assert_multiplies(build_with_pkg_config(example, root / "usr"), root / "usr")
