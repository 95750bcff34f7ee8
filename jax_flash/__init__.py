"""CUDA attention and grouped-GEMM kernels for JAX."""

from jax_flash import mods
from jax_flash._attention.api import attention
from jax_flash._attention.autodiff import save_attention
from jax_flash._attention.merge import merge_attention
from jax_flash._attention.paged.api import mla_attention, paged_attention
from jax_flash._attention.paged.append import append_kv
from jax_flash._attention.ring.api import ring_attention
from jax_flash._attention.ring.zigzag import unzigzag, zigzag
from jax_flash._attention.rope import Rope
from jax_flash._attention.varlen import varlen_attention
from jax_flash._core.primitive import SlowPathWarning
from jax_flash._cuda.toolchain import CompileError
from jax_flash._gemm.api import grouped_matmul, masked_grouped_matmul
from jax_flash._interop.flax import flax_attention_fn
from jax_flash._interop.lax import ragged_dot
from jax_flash._interop.nn import dot_product_attention
from jax_flash._moe.api import moe
from jax_flash._quantization.api import quantize
from jax_flash._quantization.quantized import Quantized, dequantize
from jax_flash._tools.explain import explain
from jax_flash._tools.profile import profile

__version__ = "0.2.0.dev0"

__all__ = [
    "CompileError",
    "Quantized",
    "Rope",
    "SlowPathWarning",
    "append_kv",
    "attention",
    "dequantize",
    "dot_product_attention",
    "explain",
    "flax_attention_fn",
    "grouped_matmul",
    "masked_grouped_matmul",
    "merge_attention",
    "mla_attention",
    "mods",
    "moe",
    "paged_attention",
    "profile",
    "quantize",
    "ragged_dot",
    "ring_attention",
    "save_attention",
    "unzigzag",
    "varlen_attention",
    "zigzag",
]
