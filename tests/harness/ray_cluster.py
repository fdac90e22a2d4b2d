"""A Ray cluster on this machine that talks to nothing else."""

import contextlib
import logging
import os
import tempfile
from unittest import mock

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}  # the second: loopback only


@contextlib.contextmanager
def local_ray(cpus):
    """Must be this process's first import of Ray, which reads its environment then."""
    with mock.patch.dict(os.environ, ENVIRONMENT), tempfile.TemporaryDirectory(dir="/tmp") as folder:
        import ray
        import ray._private.node

        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        # Even with usage statistics off, Ray's API server asks the clouds' metadata addresses where it runs.
        with mock.patch.object(ray._private.node.Node, "start_api_server"):
            ray.init(
                "local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=200 << 20,
                logging_level=logging.ERROR,
                _temp_dir=folder,
            )
        try:
            yield ray
        finally:
            ray.shutdown()
