#!/usr/bin/env bash
# Usage: install-torch.sh PYTHON
#
# On Linux, pip's usual torch brings several GB of CUDA. Where there is no NVIDIA GPU, this installs the build that fits
# the machine into PYTHON's environment, so that installing twostroke afterwards finds torch satisfied.
set -euo pipefail

python=${1:?usage: install-torch.sh PYTHON}
requirement='torch>=2.11'

if "$python" -c 'import importlib.util, sys; sys.exit(importlib.util.find_spec("torch") is None)'; then
    exit 0
fi
if [[ -n ${TORCH_INDEX_URL:-} ]]; then
    exec "$python" -m pip install --index-url "$TORCH_INDEX_URL" "$requirement"
fi
if [[ $(uname -s) != Linux ]] || nvidia-smi -L >/dev/null 2>&1; then
    exec "$python" -m pip install "$requirement"
fi

# A mirror or a wheel folder that pip is set up with may have a CPU build.
cpu_build=$("$python" -m pip index versions torch 2>/dev/null | grep -oE '2\.(1[1-9]|[2-9][0-9])\.[0-9]+\+cpu' | head -n 1) || true
if [[ -n $cpu_build ]]; then
    exec "$python" -m pip install "torch==$cpu_build"
fi

# Otherwise uv knows where PyTorch publishes its builds.
"$python" -m pip install 'uv>=0.8'
if ! "$python" -m uv pip install --python "$python" --torch-backend auto "$requirement"; then
    echo "Found no CPU build of torch. Set TORCH_INDEX_URL to an index that has one, or accept the CUDA build:" >&2
    echo "    $python -m pip install '$requirement'" >&2
    exit 1
fi
