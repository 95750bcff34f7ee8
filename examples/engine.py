"""Continuous batching with chunked prefill over a paged cache, where all requests share one prefix."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from checkpoint import Model

import jax_flash as jf

PAGE_SIZE = 16


@dataclass(eq=False)
class Request:
    tokens: list[int]  # after the shared prefix; what is generated is appended
    length: int  # The request ends at this token count.
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    logits: list[np.ndarray] = field(default_factory=list)  # of each generated token, if they are kept


class Step(NamedTuple):
    """Row 0 of the table and of the lengths is the shared prefix. The others are the slots."""

    tokens: np.ndarray
    positions: np.ndarray
    offsets: np.ndarray
    table: np.ndarray
    lengths: np.ndarray


@partial(jax.jit, donate_argnums=1)
def run_step(
    model: Model, caches: tuple[jax.Array, ...], step: Step
) -> tuple[tuple[jax.Array, ...], jax.Array, jax.Array]:
    """Return the updated caches, and each slot's next token and logits."""

    def attend(caches: tuple, layer: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple:
        paging = step.table[1:], step.lengths[1:]
        caches = jf.append_kv(caches[0], caches[1], k, v, *paging, cu_seqlens_q=step.offsets, layer=layer)
        suffix = jf.paged_attention(
            q, *caches, *paging, cu_seqlens_q=step.offsets, layer=layer, return_lse=True
        )
        # All queries attend to the prefix as one sequence, so its pages are read once.
        prefix = jf.paged_attention(
            q[None], *caches, step.table[:1], step.lengths[:1], layer=layer, causal=False, return_lse=True
        )
        return caches, jf.merge_attention([suffix[0], prefix[0][0]], [suffix[1], prefix[1][0]])[0]

    caches, x = model(jnp.asarray(step.tokens), jnp.asarray(step.positions), attend, caches)
    logits = model.logits(x[step.offsets[1:] - 1])
    return caches, logits.argmax(-1), logits


class Engine:
    """Decodes greedily. A step takes up to `chunk` tokens: one for each decoding slot, and then prompts."""

    def __init__(
        self,
        model: Model,
        *,
        slots: int,
        chunk: int,
        context: int,
        stop: int | None,
        keep_logits: bool = False,
    ) -> None:
        self.model, self.stop, self.keep_logits = model, stop, keep_logits
        self.slots, self.chunk = slots, max(chunk, slots)
        self.table_width = -(-context // PAGE_SIZE)
        layers, heads, dim = model.cache_shape
        self.free_pages = list(range((slots + 1) * self.table_width))
        self.caches = tuple(
            jnp.zeros((layers, len(self.free_pages), PAGE_SIZE, heads, dim), model.norm.dtype) for _ in "kv"
        )
        self.prefix = Request([], 0)
        for size in self.slots, self.chunk:  # compiles both programs
            self._run({}, size)[0].block_until_ready()

    def generate(self, prompts: Sequence[list[int]], new_tokens: int) -> list[Request]:
        """Return one request per prompt, with the prompt and the generated tokens."""
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        prefix = Request(list(shared), len(shared))
        self._serve([prefix], keep_pages=True)
        requests = [
            Request(prompt[len(shared) :], len(prompt) - len(shared) + new_tokens) for prompt in prompts
        ]
        self.prefix = prefix
        self._serve(requests)
        self.free_pages += prefix.pages
        self.prefix = Request([], 0)
        for request in requests:
            request.tokens[:0] = shared
        return requests

    def _serve(self, requests: Sequence[Request], keep_pages: bool = False) -> None:
        waiting, running = deque(requests), list[Request]()
        while waiting or running:
            while waiting and len(running) < self.slots:
                running.append(request := waiting.popleft())
                request.pages = [self.free_pages.pop() for _ in range(-(-request.length // PAGE_SIZE))]
            counts, token_budget = {}, self.chunk
            for request in sorted(running, key=lambda request: len(request.tokens) - request.cached):
                counts[request] = min(len(request.tokens) - request.cached, token_budget)
                token_budget -= counts[request]
            next_tokens, logits = self._run(
                counts, self.slots if self.chunk - token_budget <= self.slots else self.chunk
            )
            for slot, (request, token) in enumerate(zip(counts, next_tokens.tolist(), strict=False)):
                if request.cached < len(request.tokens):
                    continue
                if len(request.tokens) < request.length:
                    request.tokens.append(token)
                    request.logits += [np.asarray(logits)[slot]] if self.keep_logits else []
                if len(request.tokens) == request.length or token == self.stop:
                    running.remove(request)
                    self.free_pages += [] if keep_pages else request.pages

    def _run(self, counts: dict[Request, int], size: int) -> tuple[jax.Array, jax.Array]:
        """Run `counts[request]` tokens of each request, in the program for `size` tokens."""
        shapes = size, size, self.slots + 1, (self.slots + 1, self.table_width), self.slots + 1
        step, end = Step(*(np.zeros(shape, np.int32) for shape in shapes)), 0
        for row, (request, count) in enumerate([(self.prefix, 0), *counts.items()]):
            rows = slice(end, end := end + count)
            step.tokens[rows] = request.tokens[request.cached : request.cached + count]
            step.positions[rows] = self.prefix.cached + request.cached + np.arange(count)
            request.cached += count
            step.offsets[row:], step.lengths[row] = end, request.cached
            step.table[row, : len(request.pages)] = request.pages
        self.caches, next_tokens, logits = run_step(self.model, self.caches, step)
        return next_tokens, logits
