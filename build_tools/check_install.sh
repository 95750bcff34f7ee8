#!/usr/bin/env bash
# Builds the sdist into dist/, and the wheel from it. Then runs the wheel in a clean environment outside the
# checkout. The one wheel has to serve the oldest and the newest JAX.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"${1:-python3}" -m venv "$scratch/tools"
"$scratch/tools/bin/python" -m pip install --quiet uv
uv=$scratch/tools/bin/uv
rm -rf dist
"$uv" build --quiet --python "$scratch/tools/bin/python"

cd "$scratch"
unset PYTHONPATH
export JAX_FLASH_CACHE_DIR=$scratch/cache VIRTUAL_ENV=$scratch/env
"$uv" venv --quiet --python tools/bin/python env

# With nothing on the path, neither a C++ compiler nor a CUDA toolkit can help.
run_python() { PATH= "$scratch/env/bin/python" "$@"; }

"$uv" pip install --quiet "$(echo "$checkout"/dist/*.whl)[compiler]" jax==0.10.2
run_python -m jax_flash doctor
run_python -m jax_flash precompile store --arch sm_80 --head-sizes 32 --passes backward
run_python -c 'import importlib.resources as r; assert (r.files("jax_flash") / "py.typed").is_file()'
"$uv" pip install --quiet --upgrade jax
run_python -m jax_flash doctor
