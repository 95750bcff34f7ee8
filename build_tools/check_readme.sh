#!/usr/bin/env bash
# Runs the README's shell and Python blocks word for word, in a fresh clone of HEAD and a fresh environment.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"${1:-python3}" -m venv "$scratch/env"
git clone --quiet "$(dirname "$0")/.." "$scratch/clone"
cd "$scratch/clone"
source "$scratch/env/bin/activate"
unset PYTHONPATH
export JAX_FLASH_CACHE_DIR=$scratch/cache PIP_QUIET=1

print_blocks() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/!p}" README.md; }

bash -euxc "$(print_blocks sh)"
python -c "$(print_blocks python)"
