"""The public `profile`, which converts the marks of `common/profile.cuh` to a Perfetto trace."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend

from jax_flash._cuda import kernel
from jax_flash._cuda.device import Device, get_target_device, is_nvidia
from jax_flash._cuda.launch import record_launches
from jax_flash._tools.call_sites import CallSite, find_call_sites

Event = dict[str, Any]


def parse_phase_names() -> list[str]:
    return re.findall(
        r"\w+", re.findall(r"enum class Phase {(.*?)}", kernel.load_headers()["common/profile.cuh"], re.S)[0]
    )


def _make_trace_slices(times: list[float], names: list[str], end: float) -> Iterator[Event]:
    """Make one slice per mark. A wait lasts until the next mark, and a phase until the next phase."""
    next_mark = next_phase = max(end, times[-1])
    for time, name in zip(reversed(times), reversed(names), strict=True):
        role, _, phase = name.replace("_", " ").partition(" ")
        if role == "waiting":
            yield {"name": f"{role} {phase}", "ts": time, "dur": next_mark - time}
        elif role != "resumed":
            yield {"name": phase, "ts": time, "dur": next_phase - time}
            next_phase = time
        next_mark = time


def make_trace_events(launch_index: int, name: str, trace: np.ndarray) -> Iterator[Event]:
    """Make one process for the launch, and one thread per warp. Times are in µs from the CTA's start."""
    yield {"ph": "M", "pid": launch_index, "name": "process_name", "args": {"name": name}}
    all_names = np.array(parse_phase_names())
    for cta, (*warps, timestamps) in enumerate(trace):
        cycles, nanoseconds = (timestamps[1] - timestamps[0]).tolist()  # The counters wrap around.
        period = nanoseconds / max(cycles, 1) / 1000
        for warp, marks in enumerate(warps):
            warp_marks = marks[1 : 1 + marks[0, 0]]
            names = all_names[warp_marks[:, 1]].tolist()
            if roles := [x.split("_")[0] for x in names if not x.startswith(("waiting", "resumed"))]:
                track = {"pid": launch_index, "tid": cta * len(warps) + warp + 1}
                label = f"CTA {cta}, warp {warp:2}: {roles[0]}"
                yield {"ph": "M", "name": "thread_name", "args": {"name": label}, **track}
                # A warp may start before the thread that records the CTA's start.
                times = ((warp_marks[:, 0] - timestamps[0, 0]).view(np.int32).clip(0) * period).tolist()
                end = (
                    0 if len(warp_marks) == len(marks) - 1 else nanoseconds / 1000
                )  # A full trace row ends early.
                yield from (
                    {"ph": "X", **track, **x} for x in reversed([*_make_trace_slices(times, names, end)])
                )


def _collect_traces(site: CallSite, device: Device, arguments: list[Any]) -> Iterator[tuple[str, np.ndarray]]:
    if site.get_fallback_reason(device):
        return
    if site.operands is None:
        raise ValueError(
            "jf.profile cannot inspect calls inside shard_map. Pass it the function of one device's shard."
        )
    names: list[str] = []

    @jax.jit
    def run(*operands: jax.Array) -> list[jax.Array]:
        with record_launches(is_profiling=True) as sequences:
            site.operation.launch_kernels(device, *operands)
        names.extend(launch.kernel.name for sequence in sequences for launch in sequence.launches)
        return [sequence.results[x.trace] for sequence in sequences for x in sequence.launches if x.trace]

    operands = jax.jit(site.operands)(*arguments)
    jax.block_until_ready(run(*operands))  # The first run loads the kernels.
    yield from zip(names, jax.device_get(run(*operands)), strict=True)
    for other in site.list_launches(device)[1]:
        yield from _collect_traces(other, device, arguments)


def profile(f: Callable[..., Any], *args: Any, path: str | Path = "jax_flash_trace.json") -> Path:
    """Record what each warp does inside the kernels of `f(*args)`, as a trace for https://ui.perfetto.dev.

    Each call runs separately, on kernels that are compiled with the profiler. The trace covers the first four
    CTAs of a launch, with up to 8,191 marks per warp. The marks add overhead, so use it for proportions
    rather than durations.

    Args:
        f: Anything that `jax.jit` takes, on one GPU.
        *args: Its arrays.
        path: Where to write the trace, in Chrome's JSON format.

    Examples:
        >>> profile(lambda q: jf.attention(q, q, q), q, path="attention.json")  # doctest: +SKIP
    """
    if not is_nvidia(get_backend()):
        raise RuntimeError("jf.profile runs the kernels, but JAX has no NVIDIA GPU. Try jf.explain.")
    device, arguments = get_target_device(get_backend()), jax.tree.leaves(args)
    traces = [
        trace for site in find_call_sites(f, *args) for trace in _collect_traces(site, device, arguments)
    ]
    marked = (trace for trace in traces if trace[1][:, :-1, 0, 0].any())
    events = [
        event
        for launch_index, trace in enumerate(marked, 1)
        for event in make_trace_events(launch_index, *trace)
    ]
    Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))
    return Path(path)
