"""The operands that locate each sequence in a paged KV cache."""

from typing import Generic, NamedTuple

from jax_flash._attention.options import Element


class PageMetadata(NamedTuple, Generic[Element]):
    page_table: Element  # [B, pages]
    kv_lengths: Element  # [B], not yet clamped. The inputs' mask bounds are those of a full page table.
    query_starts: Element  # [B], each sequence's first token for varlen; otherwise [1]
    layer: Element  # [1]; -1 if it is out of range
