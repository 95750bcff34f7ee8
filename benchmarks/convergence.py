"""Train the example on pure JAX and on the kernels, from several seeds, and compare the losses.

python -m benchmarks.convergence
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

STEPS, WINDOW, SEEDS = 2000, 250, 3
RUN = f"--size small --context 512 --experts 4 --steps {STEPS}"
VARIANTS = {"baseline": "--attention xla --plain-experts", "bfloat16": "", "FP8": "--fp8"}


def run_training(variant: str, seed: int) -> list[float]:
    script = Path(__file__).parents[1] / "examples" / "train.py"
    with tempfile.NamedTemporaryFile() as log:
        flags = f"{RUN} {VARIANTS[variant]} --seed {seed}".split()
        subprocess.run(
            [sys.executable, script, *flags, "--log", log.name],
            env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TQDM_DISABLE": "1"},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return json.load(log)["losses"]


def main() -> None:
    with ThreadPoolExecutor(len(VARIANTS) * SEEDS) as pool:
        runs = list(pool.map(lambda run: run_training(*run), product(VARIANTS, range(SEEDS))))
    by_seed = np.reshape(runs, (len(VARIANTS), SEEDS, -1, WINDOW)).mean(-1)
    means, spread = by_seed.mean(1), np.ptp(by_seed[0], axis=0)
    print(*(f"{name:>9}" for name in ("to step", *VARIANTS, "spread")))
    for index, row in enumerate(zip(*means, spread, strict=True), 1):
        print(f"{index * WINDOW:9}", *(f"{x:9.4f}" for x in row))
    # A few seeds may agree by chance, so each window's spread counts as at least the median one.
    if not (abs(means - means[0]) <= np.maximum(spread, np.median(spread))).all():
        raise SystemExit("A mean loss differs from the baseline's by more than the spread of its seeds.")


if __name__ == "__main__":
    main()
