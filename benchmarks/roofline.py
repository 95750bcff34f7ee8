"""The minimum time of a workload on each model of GPU."""

from typing import NamedTuple

from benchmarks.workload_types import Workload


class PeakRates(NamedTuple):
    flops_per_second: float  # in 16 bits. FP8 has twice this rate.
    bytes_per_second: float


# The FLOP rate is the best that cuBLAS reaches. The bandwidth is 96% of the nominal one.
PEAK_RATES = {"H100": PeakRates(8e14, 3.2e12), "H200": PeakRates(8e14, 4.6e12)}


def get_peak_rates(device_kind: str) -> PeakRates:
    """A GPU that is not in PEAK_RATES is compared with an H100."""
    return next((rates for name, rates in PEAK_RATES.items() if name in device_kind), PEAK_RATES["H100"])


def compute_roofline_seconds(workload: Workload, device_kind: str = "H100") -> float:
    rates = get_peak_rates(device_kind)
    compute_seconds = workload.flops / (rates.flops_per_second * (2 if workload.fp8 else 1))
    return max(compute_seconds, workload.bytes / rates.bytes_per_second)
