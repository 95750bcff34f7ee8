"""The FlashMLA baselines, with the layouts that its own benchmarks use."""

from typing import Any

import torch

from benchmarks.implementation import Implementation, Inputs
from benchmarks.torch_runner import TorchImplementation, register_if_installed, to_indices
from benchmarks.workload_types import Mla


@register_if_installed(Mla, "torch:flashmla", "sgl_kernel")
def _(workload: Mla) -> Implementation:
    """SGLang's build. It gets the latent and rotary parts concatenated, and its first call makes the plan."""
    from sgl_kernel.flash_mla import flash_mla_with_kvcache, get_mla_metadata

    paging, plan = (to_indices(workload.page_table), to_indices(workload.lengths)), get_mla_metadata()

    def arrange(x: Inputs) -> Inputs:
        return {
            "q": torch.cat([x["q_latent"], x["q_rope"]], -1),
            "k": torch.cat([x["latent"], x["rope"]], -1)[:, :, None],
        }

    def run(x: Inputs) -> Any:
        return flash_mla_with_kvcache(
            x["q"], x["k"], *paging, workload.dim, *plan, softmax_scale=workload.scale, causal=True
        )[0]

    return TorchImplementation(run, arrange=arrange, compiles=True)
