"""Connections of other users than the one who runs the tests."""

import os

import pytest

from harness.wire import Wire

NOBODY = 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to connect as another user")


def connection_of(path, gid, groups=()):
    """Connects as an unprivileged user; the kernel notes the credentials at that moment."""
    own_gid, own_groups = os.getegid(), os.getgroups()
    os.setgroups(groups)
    os.setegid(gid)
    os.seteuid(NOBODY)
    try:
        return Wire(path)
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(own_groups)
