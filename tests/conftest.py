"""Fixtures that run each daemon test on both backends."""

import contextlib
import os
import sys

import pytest

pytest.register_assert_rewrite("harness")

from harness import Daemon, machine  # noqa: E402 (only after the line above are its assertions explained)

BACKENDS = ("cpu", "cuda")

sys.path.insert(0, str(machine.PYTHON_PACKAGES))


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=BACKENDS,
        default=os.environ.get("MATMULD_TEST_BACKEND"),
        help="test this backend alone (default: $MATMULD_TEST_BACKEND, or both)",
    )


def _is_wanted(item):
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if backend is None:
        return True
    only = next((name for name in BACKENDS if item.get_closest_marker(f"{name}_only")), backend)
    return backend == only and item.config.getoption("backend") in (None, backend)


def pytest_collection_modifyitems(items):
    items[:] = filter(_is_wanted, items)
    for item in items:
        if machine.SANITIZER and item.get_closest_marker("plain_build"):
            item.add_marker(pytest.mark.skip(reason="runs on the plain build only"))


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """No daemon, however a test starts it, finds or leaves state in the home folder."""
    os.environ["STATE_DIRECTORY"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    if request.param == "cuda" and (reason := machine.why_no_cuda()):
        pytest.skip(reason)
    return request.param


def _daemon_starter(backend):
    with contextlib.ExitStack() as daemons:
        yield lambda *args, **options: daemons.enter_context(Daemon(*args, **{"backend": backend, **options}))


@pytest.fixture
def start_daemon(backend):
    """Takes Daemon's arguments. Each daemon must stop cleanly when the test ends."""
    yield from _daemon_starter(backend)


@pytest.fixture(scope="module")
def start_shared_daemon(backend):
    """`start_daemon` for fixtures that last as long as their module."""
    yield from _daemon_starter(backend)
