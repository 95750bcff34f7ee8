"""Attention over a paged KV cache, for serving."""
