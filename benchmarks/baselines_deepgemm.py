"""The DeepGEMM baselines, with the layouts that its own benchmarks use."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.implementation import Implementation, Inputs
from benchmarks.torch_runner import TorchImplementation, get_offsets, register_if_installed, to_indices
from benchmarks.workload_types import GroupedGemm


def scatter_rows(tensor: Any, row_indices: Any, row_count: int) -> Any:
    """A zero tensor of `row_count` rows that holds `tensor` at `row_indices`."""
    padded = torch.zeros(
        (row_count, tensor.shape[1] * tensor.element_size()), dtype=torch.uint8, device="cuda"
    )
    padded[row_indices.long()] = tensor.view(torch.uint8)
    return padded.view(tensor.dtype)


@register_if_installed(GroupedGemm, "torch:deepgemm", "deep_gemm")
def _(workload: GroupedGemm) -> Implementation:
    """Gets padded groups, K-major weights, column-major scales and preallocated outputs.

    Its weight gradient accumulates in float32. Zeroing and casting that buffer are not timed.
    """
    import deep_gemm

    is_masked = bool(workload.capacity) or workload.m < 64 * workload.groups  # its layout for decoding
    capacity = workload.capacity or -(-int(workload.sizes.max()) // 128) * 128
    padded_sizes = np.full(workload.groups, capacity) if is_masked else -(-workload.sizes // 128) * 128
    offsets = get_offsets(padded_sizes)
    row_count = int(offsets[-1])
    row_indices = np.concatenate(
        [start + np.arange(size) for start, size in zip(offsets, workload.sizes, strict=False)]
    )
    group_ids = np.full(row_count, -1)
    group_ids[row_indices] = np.repeat(np.arange(workload.groups), workload.sizes)
    layout = to_indices(workload.sizes if is_masked else group_ids)
    row_shape = (workload.groups, capacity) if is_masked else (row_count,)
    k_sizes, k_layout = padded_sizes.tolist(), to_indices(padded_sizes)
    expected_m = math.ceil(1.2 * workload.m / workload.groups)

    def arrange(x: Inputs) -> Inputs:
        x = dict(x)
        for name in {"lhs", "lhs_scale", "cotangent"} & set(x) if not workload.capacity else ():
            x[name] = scatter_rows(x[name], to_indices(row_indices), row_count).view(*row_shape, -1)
        if workload.fp8:
            x["lhs"] = (x["lhs"], x["lhs_scale"].mT.contiguous().mT)
            x["rhs"] = (x["rhs"], x["rhs_scale"])
        else:
            x["rhs"] = x["rhs"].mT.contiguous()
        if workload.train:
            x["lhs_gradient"] = torch.zeros_like(x["lhs"])
            x["rhs_gradient"] = torch.zeros_like(x["rhs"], dtype=torch.float32)
        return x | {"out": torch.zeros((*row_shape, workload.n), dtype=torch.bfloat16, device="cuda")}

    def run(x: Inputs) -> Any:
        if is_masked:
            multiply = (
                deep_gemm.fp8_m_grouped_gemm_nt_masked
                if workload.fp8
                else deep_gemm.m_grouped_bf16_gemm_nt_masked
            )
            multiply(x["lhs"], x["rhs"], x["out"], layout, expected_m)
        else:
            multiply = (
                deep_gemm.m_grouped_fp8_gemm_nt_contiguous
                if workload.fp8
                else deep_gemm.m_grouped_bf16_gemm_nt_contiguous
            )
            multiply(x["lhs"], x["rhs"], x["out"], layout)
        if not workload.train:
            return {"out": x["out"]}
        total = x["rhs_gradient"]
        deep_gemm.m_grouped_bf16_gemm_nn_contiguous(x["cotangent"], x["rhs"], x["lhs_gradient"], layout)
        deep_gemm.k_grouped_bf16_gemm_tn_contiguous(x["cotangent"], x["lhs"], total, k_sizes, k_layout, total)
        return {"out": x["out"], "lhs": x["lhs_gradient"], "rhs": total}

    @jax.jit
    def restore(results: Inputs, x: Inputs) -> Inputs:
        if workload.capacity:
            return {"out": jnp.where((group_ids >= 0).reshape(*row_shape, 1), results["out"], 0)}
        return {
            name: a.mT if name == "rhs" else a.reshape(row_count, -1)[row_indices]
            for name, a in results.items()
        }

    return TorchImplementation(run, arrange=arrange, restore=restore, has_autograd=False, compiles=True)
