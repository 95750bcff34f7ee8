"""Time jax_flash and the baselines on one GPU, and check every result against the reference.

python -m benchmarks.run --rows 'dense|packed' --only 'jax_flash|cudnn|fa3-jax|torch:fa3' --json results.jsonl
"""

import argparse
import fcntl
import importlib
import importlib.util
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.implementation import Inputs
from benchmarks.report import print_report
from benchmarks.roofline import compute_roofline_seconds
from benchmarks.workload_types import Workload

ROW_TOLERANCE_FACTOR = 8  # The worst row's error may exceed the tolerance by this factor.
TORCH_BASELINES = "torch", "fa4", "deepgemm", "flashinfer", "flashmla", "sonicmoe"

os.environ.setdefault("JAX_PLATFORMS", "cuda")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def describe_error(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def compile_row(workload: Workload, only: str) -> Any:
    import jax

    from benchmarks import timing
    from benchmarks.implementation import REGISTRY, UnsupportedWorkloadError

    make, runners, results = timing.jit_input_maker(workload), {}, {}
    for name, build in REGISTRY[type(workload)].items():
        if not re.search(only, name):
            continue
        try:
            start, implementation = time.perf_counter(), build(workload)
            runners[name] = timing.make_runner(implementation, workload, make)
            results[name] = {
                "compile_s": round(time.perf_counter() - start, 1),
                "workspace_bytes": runners[name].workspace_bytes,
            }
        except UnsupportedWorkloadError:
            pass
        except Exception as error:
            results[name] = {"failed": describe_error(error)}
    key = jax.random.key(0)
    untuned = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    compute_reference = (
        jax.jit(timing.make_step(workload, workload.compute_reference))
        .lower(jax.eval_shape(make, key))
        .compile(untuned)
    )
    return make.lower(key).compile(), compute_reference, runners, results


def time_row(
    workload: Workload,
    make: Callable,
    compute_reference: Callable,
    runners: dict[str, Any],
    results: dict[str, Any],
) -> Inputs:
    import jax

    from benchmarks import timing

    sets = [make(jax.random.key(workload.seed + i)) for i in range(timing.count_input_sets(workload))]
    expected = compute_reference(sets[0])
    for name, runner in list(runners.items()):
        try:
            actual = runner.load(sets)
            if runner.implementation.is_exact:
                errors = [timing.compute_relative_errors(actual[part], expected[part]) for part in expected]
                total_error, row = np.max(errors, 0).tolist()
                is_correct = (
                    total_error < workload.tolerance and row < ROW_TOLERANCE_FACTOR * workload.tolerance
                )
                results[name] |= {"error": total_error, "row_error": row, "wrong": not is_correct}
        except Exception as error:
            results[name] = {"failed": describe_error(error)}
            del runners[name]
    for name, seconds in timing.time_interleaved(runners).items():
        results[name]["us"] = round(seconds * 1e6, 1)
    runners.clear()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()
    return {
        "shape": workload.shape_label,
        "row": workload.name,
        "device": jax.devices()[0].device_kind,
        "flops": float(workload.flops),
        "bytes": float(workload.bytes),
        "roofline_us": round(compute_roofline_seconds(workload, jax.devices()[0].device_kind) * 1e6, 1),
        "results": results,
    }


def needs_torch(only: str) -> bool:
    return not only or "torch" in only or "limit" in only


def run_worker(rows: Any, only: str, log: Path, lock_path: str) -> None:
    """Workers compile in parallel under a shared lock, and then use the GPU under an exclusive one."""
    with open(lock_path) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        modules = ["jax_flash_implementations", "interfaces", "baselines_jax"]
        if needs_torch(only) and importlib.util.find_spec("torch"):
            modules += [f"baselines_{name}" for name in TORCH_BASELINES]
        for module in modules:
            importlib.import_module(f"benchmarks.{module}")
        compiled = [(workload, *compile_row(workload, only)) for workload in rows]
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for row in compiled:
            result = json.dumps(time_row(*row))
            with open(log, "a") as file:
                print(result, file=file)
        os._exit(0)  # frees the GPU and the lock together


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", default="", help="regular expression on row names")
    parser.add_argument("--only", default="", help="regular expression on implementation names")
    parser.add_argument("--workloads", default="benchmarks.workloads", help="module that defines WORKLOADS")
    parser.add_argument("--json", type=Path, default=Path("results.jsonl"))
    parser.add_argument("--jobs", type=int, default=min(12, os.cpu_count() or 1))
    args = parser.parse_args()

    rows = [
        workload
        for workload in importlib.import_module(args.workloads).WORKLOADS
        if re.search(args.rows, workload.name)
    ]
    order = sorted(
        rows, key=lambda workload: not workload.train
    )  # spreads the slow compiles over the workers
    args.json.write_text("")
    with tempfile.NamedTemporaryFile() as lock:
        spawn = multiprocessing.get_context("spawn").Process
        shards = [order[i :: args.jobs] for i in range(min(args.jobs, len(rows)))]
        workers = [
            spawn(target=run_worker, args=(shard, args.only, args.json, lock.name)) for shard in shards
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    done = {row["row"]: row for row in map(json.loads, args.json.read_text().splitlines())}
    args.json.write_text(
        "".join(json.dumps(done[workload.name]) + "\n" for workload in rows if workload.name in done)
    )
    valid = print_report(args.json)
    if missing := [workload.name for workload in rows if workload.name not in done]:
        raise SystemExit(f"a worker crashed before finishing: {', '.join(missing)}")
    if re.search(args.only, "jax_flash") and not valid:
        raise SystemExit("jax_flash is wrong, failed or is not installed on some rows")


if __name__ == "__main__":
    main()
