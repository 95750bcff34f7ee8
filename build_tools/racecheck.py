"""A pytest plugin that restates the kernels' mbarrier protocol in a form that racecheck can follow.

One lane arrives for its whole warp, after a `__syncwarp` that orders the other lanes' accesses. racecheck
does not carry that order through the mbarrier, and reports those lanes as racing. Here every arrival counts
32, and each lane of a warp contributes 1 of them itself. The barriers' phases complete at the same points.
"""

from build_tools.mutations import replace_in_header
from jax_flash._cuda import kernel

_ARRIVE = 'asm volatile("mbarrier.arrive.shared.b64 _, [%0], {};" ::"r"(get_smem_address(this)) : "memory");'
_REPLACEMENTS = {
    '"r"(arrival_count)': '"r"(32 * arrival_count)',
    "mbarrier.arrive.shared.b64 _, [%0];": "mbarrier.arrive.shared.b64 _, [%0], 32;",
    "if (elect_one()) arrive();": _ARRIVE.format(1),
    "INLINE void arrive_after_cp_async() {": "INLINE void arrive_after_cp_async() {" + _ARRIVE.format(31),
    "arrive_expect_tx(uint32_t bytes) {": "arrive_expect_tx(uint32_t bytes) {" + _ARRIVE.format(31),
    "arrive_in_peer_cta(int cta_rank) {": "arrive_in_peer_cta(int cta_rank, int count = 32) {",
    'shared::cluster.b64 _, [%0];" ::"r"(': 'shared::cluster.b64 _, [%1], %0;" ::"r"(count), "r"(',
    "if (get_lane_index() < kClusterSize)": "for (int cta_rank = 0; cta_rank < kClusterSize; ++cta_rank)",
    "arrive_in_peer_cta(get_lane_index())": "arrive_in_peer_cta(cta_rank, 1)",
}


def patch_headers() -> dict[str, str]:
    headers = dict(kernel.load_headers())
    for original, replacement in _REPLACEMENTS.items():
        headers = replace_in_header(headers, "arch/sm90/pipeline.cuh", original, replacement)
    return headers


def pytest_configure() -> None:
    headers = patch_headers()
    kernel.load_headers = lambda: headers  # type: ignore[assignment]
