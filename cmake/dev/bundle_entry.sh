#!/usr/bin/env bash
# A bundle's dev script: the project's own, on the bundled build and the host's Python.
set -euo pipefail
bundle=$(dirname "$(readlink -f "$0")")
export MATMULD_BUILD=$bundle MATMULD_PYTHON=${MATMULD_PYTHON:-python3}
[[ ! -d $bundle/models ]] || export MATMULD_MODELS=${MATMULD_MODELS:-$bundle/models}

# A host's CUDA libraries are often off the loader's path: in a toolkit, or in PyTorch's wheels.
if [[ $(/sbin/ldconfig -p) != *libcublasLt.so.13* ]]; then
    wheels=$("$MATMULD_PYTHON" -c 'import site; print(site.getsitepackages()[0])' 2>/dev/null || true)
    for folder in "${CUDA_HOME:-/usr/local/cuda}"/{lib64,lib} "$wheels/nvidia/cu13/lib"; do
        [[ ! -e $folder/libcublasLt.so.13 ]] || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
    done
fi
exec bash "$bundle/source/dev" "$@"
