"""What the tests share: a real daemon, a wire client, the float64 reference and real weights."""

from harness.daemon import Daemon, StartError, run
from harness.machine import BUILD, MATMULCTL, MATMULD, ROOT, SANITIZER, free_port, has_gpu, need, wait_until
from harness.models import model_file
from harness.reference import HEIGHTS, assert_right, assert_same_bits, random_rows, reference
from harness.wire import DTYPES, Reply, Wire, WireError, dtype_name, frame, gemm_frame

__all__ = [
    "BUILD",
    "DTYPES",
    "HEIGHTS",
    "MATMULCTL",
    "MATMULD",
    "ROOT",
    "SANITIZER",
    "Daemon",
    "Reply",
    "StartError",
    "Wire",
    "WireError",
    "assert_right",
    "assert_same_bits",
    "dtype_name",
    "frame",
    "free_port",
    "gemm_frame",
    "has_gpu",
    "model_file",
    "need",
    "random_rows",
    "reference",
    "run",
    "wait_until",
]
