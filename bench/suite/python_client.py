"""The section on the Python package, against PyTorch in process."""

import os
from collections.abc import Iterator

from suite.figures import Figure, at_most_times, worst
from suite.programs import BUILD, listed, script
from suite.session import REFERENCE, Session

IN_PLACE_FROM_M = 128
MPS_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"  # set by whoever runs the suite under MPS


def prepended(variable: str, folder: object) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))}


def python_client(session: Session) -> Iterator[Figure]:
    command = [*script("python_peer.py"), "--socket", session.daemon.socket, "--matrix", REFERENCE]
    command += ["--heights", listed(session.scale.heights), "--seconds", session.seconds(0.04)]
    env = prepended("PYTHONPATH", BUILD / "lib" / "python") | prepended("LD_LIBRARY_PATH", BUILD / "lib")
    peer = session.run(
        [*command, *([] if session.on_gpu else ["--no-torch"])], env | {"MATMULD_BUILD": str(BUILD)}
    )

    plain = [Figure(f"M={run['m']}", run["numpy_us"], "us", run.get("torch_us")) for run in peer["heights"]]
    session.series["NumPy against PyTorch"] = plain
    yield Figure("NumPy M=1 vs PyTorch", plain[0].value, "us", plain[0].baseline, at_most_times(0.5))
    yield worst("NumPy vs PyTorch, worst", plain, at_most_times(1))

    in_place = session.series["NumPy in place against cuBLASLt"] = [
        Figure(f"M={run['m']}", run["in_place_us"], "us", session.cublas_us(run["m"]))
        for run in peer["heights"]
        if run["m"] >= IN_PLACE_FROM_M
    ]
    yield worst("NumPy in place vs cuBLASLt, worst", in_place, at_most_times(1.1))

    many = peer["processes"]
    mps = "under MPS" if MPS_VARIABLE in os.environ else "without MPS"
    name = f"{many['clients']} Python processes vs PyTorch {mps}"
    yield Figure(name, many["requests_per_s"], "req/s", many.get("torch_requests_per_s"))
    for run in peer.get("device", []):
        target = at_most_times(2) if run["m"] == 1 and MPS_VARIABLE in os.environ else None
        yield Figure(f"CUDA tensors M={run['m']} {mps}", run["ours_us"], "us", run["torch_us"], target)
