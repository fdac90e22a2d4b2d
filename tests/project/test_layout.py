"""The layout's rules: includes are written from the root, and point one way."""

import collections
import graphlib
import re

import pytest

from harness import BUILD, ROOT, need, run

pytestmark = pytest.mark.plain_build

# Each part may include itself and the parts listed for it.
EVERYWHERE_IN_DAEMON = ["daemon/support", "proto"]
LAYERS = [
    "daemon/front",
    "daemon/loader",
    "daemon/table",
    "daemon/store",
    "daemon/core",
    "daemon/backend",
    "daemon/epilogue",
]
MAY_INCLUDE = {
    "daemon/main.c": LAYERS + EVERYWHERE_IN_DAEMON,
    **{layer: LAYERS[index:] + EVERYWHERE_IN_DAEMON for index, layer in enumerate(LAYERS)},
    "daemon/support": ["proto"],
    "kernels": [],
    "proto": [],
    "clients/c": ["proto"],
    "clients/cli": ["clients/c", "proto"],
    "clients/python": ["clients/c", "proto"],
}
MAY_INCLUDE["daemon/backend"].append("kernels")

PROJECT_FOLDERS = ("bench", "clients", "daemon", "kernels", "proto", "tests")
# The rest of the daemon sees these only through backend.h.
BACKENDS = ("daemon/backend/cpu", "daemon/backend/cuda")
PUBLIC_HEADER = "matmuld.h"


def is_within(path, part):
    return path == part or path.startswith(f"{part}/")


def wrong_includes(path, text):
    part = next((part for part in MAY_INCLUDE if is_within(path, part)), None)
    assert part is not None, f"{path} is in no known part of the layout"
    for bracket, name in re.findall(r'^\s*#\s*include\s*(["<])([^">]+)', text, re.M):
        if name == PUBLIC_HEADER:
            name = f"clients/c/{name}"
        if bracket == "<" and name.split("/")[0] not in PROJECT_FOLDERS:
            continue
        if ".." in name or not any(is_within(name, allowed) for allowed in [part, *MAY_INCLUDE[part]]):
            yield f"{path} includes {name}"
        elif part != "daemon/backend" and any(is_within(name, backend) for backend in BACKENDS):
            yield f"{path} includes {name}, not backend.h"


def test_includes_point_one_way():
    files = [
        file
        for folder in ("clients", "daemon", "kernels", "proto")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".c", ".h", ".cu", ".cuh")
    ]
    assert files
    assert [w for file in files for w in wrong_includes(str(file.relative_to(ROOT)), file.read_text())] == []


def test_the_fronts_folders_include_each_other_in_no_circle():
    uses = {
        folder.name: {
            name
            for file in folder.iterdir()
            for name in re.findall(r'#include "daemon/front/(\w+)/', file.read_text())
            if name != folder.name
        }
        for folder in (ROOT / "daemon" / "front").iterdir()
        if folder.is_dir()
    }
    order = list(graphlib.TopologicalSorter(uses).static_order())  # raises CycleError, naming the folders
    assert order.index("http") < order.index("kserve")


@pytest.mark.parametrize(
    ("path", "include"),
    [
        ("daemon/core/engine.c", '"daemon/front/server.h"'),
        ("daemon/core/engine.c", '"kernels/cpu/gemm.h"'),
        ("daemon/support/log.c", "<daemon/core/engine.h>"),
        ("daemon/core/engine.c", '"daemon/core/../front/server.h"'),
        ("daemon/front/service.c", '"daemon/backend/cpu/pool.h"'),
        ("daemon/main.c", '"daemon/backend/cuda/gpu.h"'),
        ("kernels/cpu/gemm.c", '"proto/dtype.h"'),
        ("clients/cli/main.c", '"daemon/support/log.h"'),
        ("proto/frame.c", '"frame.h"'),
    ],
)
def test_a_wrong_include_is_caught(path, include):
    assert len(list(wrong_includes(path, f"#include <stdio.h>\n#include {include}\n"))) == 1


@pytest.mark.parametrize(
    "folder", ["CMakeFiles/daemon.dir/daemon/table", "clients/c", "CMakeFiles/daemon.dir/daemon/front"]
)
def test_source_files_call_each_other_in_no_circle(folder):
    need("nm")
    objects = list((BUILD / folder).rglob("*.c.o"))
    if not objects:
        pytest.skip("needs the build's object files")
    home, wants = {}, collections.defaultdict(set)
    for line in run("nm", "--print-file-name", "--extern-only", *objects).stdout.splitlines():
        file, _, entry = line.partition(":")
        kind, symbol = entry.split()[-2:]
        if kind == "U":
            wants[file].add(symbol)
        else:
            home[symbol] = file
    uses = {file: {home[symbol] for symbol in wanted if symbol in home} for file, wanted in wants.items()}
    assert any(uses.values())
    graphlib.TopologicalSorter(uses).prepare()  # raises CycleError, naming the files
