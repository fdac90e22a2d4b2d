"""From expressions and users' IR to PTX and cubins. Nothing here needs a GPU."""

import ctypes
import functools
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import BUILD, MATMULD, ROOT, need, run
from harness.docs import doc_block

MODERN_IR = ROOT / "tests/epilogue/modern.ll"
CLANGS = [name for version in range(14, 23) if shutil.which(name := f"clang-{version}")] or ["clang"]

KERNEL = """
extern "C" __device__ float matmuld_epilogue(float x, int n, const float *v);
extern "C" __global__ void finish(float *c, const float *v) {
    c[threadIdx.x] = matmuld_epilogue(c[threadIdx.x], threadIdx.x, v + 2 * threadIdx.x);
}
"""

# Tables, a struct, a loop, a helper, a local array, and what clang turns into intrinsics.
USERS_C = """
struct piece { int weight; float at[3]; };
static const struct piece pieces[2] = {{1, {1, 2, 3}}, {-2, {4, 5, 6}}};
static __attribute__((noinline)) float sum(const float *values, int count) {
    float total = 0;
    for (int i = 0; i < count; i++)
        total += values[i];
    return total;
}
float matmuld_epilogue(float x, int n, const float *v) {
    float ramp[8];
    for (int i = 0; i < 8; i++)
        ramp[i] = x * i;
    struct piece piece = pieces[n & 1];
    return -x * v[1] + v[0] + piece.weight * piece.at[n % 3] + pieces[1].at[n % 2] + sum(ramp, n & 7) +
           __builtin_fabsf(x) + (n < 3 ? 3 : n) + __builtin_abs(n - 9) + __builtin_isnormal(x);
}
"""

# A method, which clang aligns, and libm's names, which only some versions turn into intrinsics.
USERS_CPP = """
extern "C" {
float tanhf(float), sqrtf(float), __nv_tanhf(float);
double erf(double);
float logf(float x) { return 2 * x; }
}
struct Line {
    float slope, offset;
    float at(float x) const { return slope * x + offset; }
};
extern "C" float matmuld_epilogue(float x, int n, const float *v) {
    return Line{v[0], v[1]}.at(tanhf(x)) + sqrtf(n) + erf(x) + __nv_tanhf(x) + logf(x);
}
"""

TRIVIAL_NUMBA = """
from numba import cuda, types
def same(x):
    return x
cuda.compile(same, types.float32(types.float32), device=True, cc=(8, 0))
"""


def users_c(x, n, v):
    pieces = (1 + n % 3) if n % 2 == 0 else -2 * (4 + n % 3)
    others = 4 + n % 2 + x * sum(range(n & 7)) + abs(x) + max(n, 3) + abs(n - 9) + (x != 0)
    return -x * v[1] + v[0] + pieces + others


def emit(form, env=None, **keys):
    settings = [word for key, value in keys.items() for word in ("--set", f"matrices.w.{key}={value}")]
    return run(MATMULD, "--matrix", "w=random:8x8", *settings, "--emit", form, "w", env=env)


def emitted(form, **keys):
    result = emit(form, **keys)
    assert result.returncode == 0, result.stderr
    return result.stdout


@functools.cache
def why_no_nvvm():
    complaint = emit("ptx", epilogue="x").stderr
    return complaint if "there is no usable" in complaint else None


@pytest.fixture
def nvvm():
    if why_no_nvvm():
        pytest.skip("libNVVM is not installed")


def on_the_host(ir, folder, stubs=""):
    """The IR's function compiled for this CPU, so that its meaning can be checked without a GPU."""
    (folder / "host.ll").write_text(re.sub(r'target \w+ = "[^"]*"', "", ir))
    (folder / "stubs.c").write_text("#include <math.h>\n" + stubs)
    sources = [folder / "host.ll", folder / "stubs.c"]
    result = run(need(CLANGS[0]), "-w", "-shared", "-fPIC", *sources, "-lm", "-o", folder / "host.so")
    assert result.returncode == 0, result.stderr
    function = ctypes.CDLL(folder / "host.so").matmuld_epilogue
    function.restype = ctypes.c_float
    return lambda x, n, v: function(ctypes.c_float(x), n, (ctypes.c_float * len(v))(*v))


def libdevice_stubs(*names):
    return "".join(f"float __nv_{name}f(float x) {{ return {name}f(x); }}\n" for name in names)


def float_instructions(ptx):
    return set(re.findall(r"\b((?:add|sub|mul|div|fma|sqrt)\.\S*f32)", ptx))


@pytest.mark.plain_build
class TestLibraries:
    def test_nothing_is_contracted_or_flushed_unless_asked(self, nvvm):
        expression = "sqrt(x * n + 3) / (x - 2)"
        exact = float_instructions(emitted("ptx", epilogue=expression))
        assert exact == {"mul.rn.f32", "add.rn.f32", "sqrt.rn.f32", "div.rn.f32"}
        fast = float_instructions(emitted("ptx", epilogue=expression, fastmath="true"))
        assert fast == {"fma.rn.ftz.f32", "sub.rn.ftz.f32", "sqrt.approx.ftz.f32", "div.full.ftz.f32"}

    def test_fast_math_flags_in_a_users_ir_count_for_nothing(self, nvvm):
        assert float_instructions(emitted("ptx", epilogue_ir=MODERN_IR)) == {"mul.rn.f32", "add.rn.f32"}
        assert "fma.rn.ftz.f32" in emitted("ptx", epilogue_ir=MODERN_IR, fastmath="true")

    def test_libnvvms_error_points_into_the_users_file(self, nvvm, tmp_path):
        (tmp_path / "e.ll").write_text(MODERN_IR.read_text().replace("and i32 %1", "und i32 %1"))
        result = emit("ptx", epilogue_ir=tmp_path / "e.ll")
        assert result.returncode == 78
        assert re.search(r"\(13, \d+\).*expected instruction opcode", result.stderr)

    def test_a_missing_part_is_named(self, nvvm, tmp_path):
        home = tmp_path / "odd {name}"
        env = {"MATMULD_CUDA_HOME": home}
        assert "needs libNVVM" in emit("ptx", env, epilogue="x").stderr
        assert emit("ir", env, epilogue="x").returncode == 0

        toolkit = Path(need("nvcc")).resolve().parents[1]
        pip_folder = home / "lib/python3.12/site-packages/nvidia/cu13"
        for name, folder, complaint in [
            ("libnvvm.so.4", "lib", "needs libdevice"),
            ("libdevice.10.bc", "nvvm/libdevice", ""),
        ]:
            part = next(toolkit.rglob(name), None) or pytest.skip(f"{toolkit} has no {name}")
            (pip_folder / folder).mkdir(parents=True)
            (pip_folder / folder / name).symlink_to(part)
            result = emit("ptx", env, epilogue="x")
            assert complaint in result.stderr and result.returncode == (78 if complaint else 0)

    @pytest.mark.parametrize("target", ["90a", "100"])
    def test_the_call_is_inlined_into_a_kernel(self, nvvm, tmp_path, target):
        (tmp_path / "k.cu").write_text(KERNEL)
        fatbin = tmp_path / "k.fatbin"
        code = f"-gencode=arch=compute_{target},code=lto_{target}"
        subprocess.run([need("nvcc"), "-dc", "-fatbin", code, tmp_path / "k.cu", "-o", fatbin], check=True)
        link = functools.partial(run, BUILD / "tests/epilogue_link", fatbin)

        result = link(f"sm_{target}", "gelu(x * scale + bias)", f"@{MODERN_IR}", "gelu(x * scale + bias)")
        assert result.returncode == 0, result.stderr
        assert re.fullmatch(r"\d+\.\d+ 2\.\d+ \d+\.\d+\n", result.stdout)
        cubins = [Path(f"{fatbin}.{i}").read_bytes() for i in range(3)]
        assert cubins[0] == cubins[2] != cubins[1]
        assert all(b".text.finish" in cubin and b"matmuld_epilogue" not in cubin for cubin in cubins)

        assert "cannot compile for sm_999" in link("sm_999", "x").stderr
        assert "nvJitLink" in link("sm_80", "x").stderr
        assert "needs nvJitLink" in link("sm_90a", "x", env={"MATMULD_CUDA_HOME": tmp_path}).stderr

    @pytest.mark.parametrize("flags", ["-O0", "-O2 -g -ffast-math"])
    @pytest.mark.parametrize("clang", CLANGS)
    def test_clangs_ir_compiles_and_keeps_its_meaning(self, tmp_path, clang, flags):
        (tmp_path / "e.c").write_text(USERS_C)
        command = [need(clang), "--target=nvptx64-nvidia-cuda", *flags.split(), "-S", "-emit-llvm", "e.c"]
        subprocess.run(command, cwd=tmp_path, check=True)
        function = on_the_host(
            emitted("ir", epilogue_ir=tmp_path / "e.ll"), tmp_path, libdevice_stubs("fabs")
        )
        for n, x in enumerate(np.arange(-3, 3, 0.5)):
            assert function(x, n, [16, 0.25]) == users_c(x, n, [16, 0.25])
        if not why_no_nvvm():
            assert ".func" in emitted("ptx", epilogue_ir=tmp_path / "e.ll")

    @pytest.mark.parametrize("clang", CLANGS)
    def test_cpp_that_calls_libm_compiles_and_keeps_its_meaning(self, nvvm, tmp_path, clang):
        (tmp_path / "e.cpp").write_text(USERS_CPP)
        command = [need(clang), "--target=nvptx64-nvidia-cuda", "-fno-builtin", "-S", "-emit-llvm", "e.cpp"]
        subprocess.run(command, cwd=tmp_path, check=True)
        assert ".extern" not in emitted("ptx", epilogue_ir=tmp_path / "e.ll")
        stubs = libdevice_stubs("tanh", "sqrt") + "double __nv_erf(double x) { return erf(x); }"
        function = on_the_host(emitted("ir", epilogue_ir=tmp_path / "e.ll"), tmp_path, stubs)
        assert function(0.5, 9, [2, 1]) == pytest.approx(3 * math.tanh(0.5) + math.erf(0.5) + 5, rel=1e-6)

    def test_the_docs_c_example_compiles(self, nvvm, tmp_path):
        (tmp_path / "epilogue.c").write_text(doc_block("epilogues.md", "c", "matmuld_epilogue"))
        flags = doc_block("epilogues.md", "sh", "clang").split()[1:]
        subprocess.run([need(CLANGS[-1]), *flags], cwd=tmp_path, check=True)
        assert "fma.rn.f32" in emitted("ptx", epilogue_ir=tmp_path / "epilogue.ll")

    def test_the_docs_numba_example_compiles(self, nvvm, tmp_path):
        python = os.environ.get("MATMULD_NUMBA_PYTHON", sys.executable)
        if run(python, "-c", "import numba_cuda").returncode != 0:
            pytest.skip("numba-cuda is not installed")
        (tmp_path / "epilogue.py").write_text(doc_block("epilogues.md", "python", "numba"))
        env = {"CUDA_HOME": Path(need("nvcc")).resolve().parents[1], "NUMBA_DUMP_LLVM": 1}
        result = run(python, "epilogue.py", cwd=tmp_path, env=env)
        if result.returncode != 0 and (trivial := run(python, "-c", TRIVIAL_NUMBA, env=env)).returncode != 0:
            reason = trivial.stderr.strip().rpartition("\n")[2]
            pytest.skip(f"this numba-cuda cannot compile even a trivial function: {reason}")
        assert result.returncode == 0, result.stderr
        (tmp_path / "epilogue.ll").write_text(result.stdout)
        assert "ex2.approx" in emitted("ptx", epilogue_ir=tmp_path / "epilogue.ll")

    def test_an_expressions_ir_means_what_it_says(self, tmp_path):
        expression = "n >= 4 && x != 1 ? min(gelu(x), 1) : -max(x, 0) / sqrt(n + 1) + (x <= -2) - silu(x)"
        stubs = libdevice_stubs("erfc", "sqrt", "exp")
        function = on_the_host(emitted("ir", epilogue=expression), tmp_path, stubs)
        for n, x, expected in [
            (4, 0.5, 0.3457312),
            (5, 3, 1),
            (3, 2, -2.761594),
            (8, 1, -1.064392),
            (0, -2, 1.238406),
        ]:
            assert function(x, n, []) == pytest.approx(expected, rel=1e-6)
        assert np.isnan(function(np.nan, 4, []))


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b"", "has no such function"),
        (b"BC\xc0\xde\x35\x14\0\0", "llvm-dis"),
        (b".version 8.0\n.target sm_80\n", "is PTX"),
        (MODERN_IR.read_text().encode("utf-16"), "UTF-16"),
        (b'target triple = "x86_64-pc-linux-gnu"\n', "--target=nvptx64"),
        (b"define float @_Z16matmuld_epiloguefiPKf(float %x, i32 %n, float* %v) {", 'extern "C"'),
        (b"define double @matmuld_epilogue(float %x, i32 %n, float* %v) {", "it has: define double"),
        (b"define float @matmuld_epilogue(float %x, i64 %n, float* %v) {", "it has: define float"),
        (b"define float @matmuld_epilogue(float %x, i32 %n, float** %v) {", "it has: define float"),
        (b"define float @matmuld_epilogue(float %x, i32 %n) {", "it has: define float"),
        (b"define float @matmuld_epilogue(float %x, i32 %n, ptr %v, i32 %m) {", "it has: define float"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_the_documented_function_is_named(tmp_path, contents, complaint):
    (tmp_path / "e.ll").write_bytes(contents)
    result = emit("ir", epilogue_ir=tmp_path / "e.ll")
    assert result.returncode == 78
    assert complaint in result.stderr


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    (tmp_path / "e.ll").write_bytes(MODERN_IR.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert emitted("ir", epilogue_ir=tmp_path / "e.ll") == emitted("ir", epilogue_ir=MODERN_IR)
