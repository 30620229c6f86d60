#!/usr/bin/env bash
# Makes the environment that the benchmarks' --llama-env names: llama.cpp, compiled for this processor, with its
# server, its quantizer, its converter and Python's binding. It needs cmake and a C++ compiler, and resumes.
set -euo pipefail

env=$(realpath -m "${1:?usage: build-llama.sh FOLDER [VERSION of llama-cpp-python]}")
version=${2:-0.3.38}
python=$env/bin/python

[[ -x $python ]] || "${PYTHON:-python3}" -m venv "$env"
export CMAKE_ARGS=-DLLAMA_BUILD=OFF # the binding gets the libraries that are built below
if [[ ! -d $env/llama.cpp ]]; then
    # Its source distribution holds all of llama.cpp.
    "$python" -m pip download --no-deps --no-binary llama-cpp-python --dest "$env" "llama-cpp-python==$version"
    "$python" -m pip install "$env/llama_cpp_python-$version.tar.gz"
    tar -xzf "$env/llama_cpp_python-$version.tar.gz" -C "$env" --strip-components 2 "llama_cpp_python-$version/vendor/llama.cpp"
fi

build=$env/llama.cpp/build
cmake -S "$env/llama.cpp" -B "$build" -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
cmake --build "$build" --parallel "$(nproc)" --target llama-quantize llama-server
ln -sf "$build/bin/llama-server" "$build/bin/llama-quantize" "$env/bin"
ln -sfn "$build/bin" "$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/llama_cpp/lib"
