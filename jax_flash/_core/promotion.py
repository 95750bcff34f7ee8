"""When a long contraction needs the two-level accumulation of `common/promotion.cuh`."""

import numpy as np


def get_promotion_length(term_count: int, dtype: np.dtype, *, training: bool = False) -> int:
    """Return `kPromotionLength` of promotion.cuh, for a contraction over at most `term_count` terms.

    Without promotion, the result's relative error stays below a fifth of the rounding error of `dtype`. In
    training it has to stay near that of `out` with its residual. FP8 kernels promote after every block.
    """
    max_term_count = 2**13 if training or dtype == np.float16 else 2**16
    return max_term_count // 2 if term_count > max_term_count and dtype.itemsize == 2 else 0


def get_gemm_promotion_length(term_count: int, dtype: np.dtype) -> int:
    """Return `kPromotionLength` for a GEMM, whose mainloop has no slack to hide a promotion in.

    Up to 2^15 terms, which covers the widths of real layers, the error stays below half of float16's rounding
    error without promotion.
    """
    return get_promotion_length(term_count, dtype) if term_count > 2**15 else 0
