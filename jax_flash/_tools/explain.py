"""The public `explain`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_backend

from jax_flash._attention.mask_bounds import KEY_BEGIN, QUERY_BEGIN, QUERY_END, get_key_range
from jax_flash._attention.operations import Accumulate, Backward, Forward
from jax_flash._attention.options import Inputs, Options
from jax_flash._core.shapes import ceil_div, search_sorted
from jax_flash._cuda.device import ARCH_VARIABLE, Device, get_target_device, has_target
from jax_flash._cuda.launch import Launch
from jax_flash._tools.call_sites import CallSite, find_call_sites


@dataclass(frozen=True)
class KernelUse:
    name: str  # as profilers show it
    blocks: int  # the CTA count
    tile: tuple[int, int] | None  # queries by keys, or rows by columns
    skipped: float | None  # the fraction of attention tiles that are fully masked

    def __str__(self) -> str:
        tile = ", tiles of {} x {}".format(*self.tile) if self.tile else ""
        skipped = "" if self.skipped is None else f", {self.skipped:.0%} skipped"
        return f"{self.name}: {self.blocks} {'block' if self.blocks == 1 else 'blocks'}{tile}{skipped}"


@dataclass(frozen=True)
class Call:
    name: str
    operands: tuple[jax.ShapeDtypeStruct, ...]
    kernels: tuple[KernelUse, ...] = ()
    workspace_bytes: int = 0
    why_xla: str | None = None

    def __str__(self) -> str:
        operands = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in self.operands[:2])
        lines = (
            [self.why_xla] if self.why_xla else [*self.kernels, f"workspace: {self.workspace_bytes:,} bytes"]
        )
        return "\n    ".join([f"{self.name} of {operands}", *map(str, lines)])


class Explanation(tuple[Call, ...]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "No call to jax_flash."

    __repr__ = __str__


def _mark_visited_tiles(begin: jax.Array, end: jax.Array, width: int, tile_count: int) -> jax.Array:
    """Return which tiles overlap any of the key ranges [begin, end), in linear time."""
    ranges = (begin < end).astype(np.int32)
    changes = (
        jnp.zeros(tile_count + 1, np.int32)
        .at[begin // width]
        .add(ranges)
        .at[ceil_div(end, width)]
        .add(-ranges)
    )
    return changes.cumsum()[:-1] > 0


def _compute_skipped_fraction(options: Options, tile: tuple[int, int], operands: Sequence[Any]) -> jax.Array:
    """Return the fully masked fraction of one vmap index's tiles, on a grid from the first query and key."""
    inputs, (height, width) = Inputs.unflatten(options, operands)[0], tile
    (batch_size, q_length, head_count, _), kv_length = inputs.q.shape, inputs.k.shape[1]
    rows, columns = ceil_div(q_length, height), ceil_div(kv_length, width)
    h, i, j = jnp.ogrid[:head_count, :height, : columns * width]

    def compute_for_tile_row(tile_row: jax.Array) -> jax.Array:
        b, query = tile_row // rows, i + tile_row % rows * height
        mask_bounds, first_key = inputs.mask_bounds[b % len(inputs.mask_bounds)], jnp.int32(0)
        if options.is_varlen:
            b = search_sorted(inputs.mask_bounds[:-2, QUERY_END], query.ravel() + 1).reshape(query.shape)
            mask_bounds = jnp.moveaxis(inputs.mask_bounds[b], -1, 0)
            query, first_key = query - mask_bounds[QUERY_BEGIN], mask_bounds[KEY_BEGIN]
        begin, end = (first_key + x for x in get_key_range(mask_bounds[:4], query))
        if not options.mods.mask:
            return 1 - _mark_visited_tiles(begin, end, width, columns).mean()
        coordinates = {"b": b, "h": h, "i": query, "j": j - first_key}
        (mod_result,) = options.mods.mask.program(
            inputs.arrays, **{n: x.astype(np.int32) for n, x in coordinates.items()}
        )
        unmasked = jnp.where(mod_result, (begin <= j) & (j < end), False)
        return 1 - unmasked.reshape(-1, height, columns, width).any((1, 3)).mean()

    return jax.lax.map(compute_for_tile_row, jnp.arange(batch_size * rows)).mean()


def _get_skipped_fraction(site: CallSite, launch: Launch, arguments: Sequence[Any]) -> float | None:
    operation, operands, tile = site.operation, site.operands, launch.tile
    if not isinstance(operation, Forward | Accumulate | Backward):
        return None
    if not (tile and "attention" in launch.kernel.name):
        return None
    options, first = operation.options, (0,) * len(operation.signature.batch_shape(site.shapes))
    compute_fraction = functools.partial(_compute_skipped_fraction, options, tile)
    if operands and not any(isinstance(x, jax.ShapeDtypeStruct) for x in arguments):
        return float(
            jax.jit(lambda *flat: compute_fraction([jnp.asarray(x)[first] for x in operands(*flat)]))(
                *arguments
            )
        )
    if options.mods.mask or options.is_varlen:
        return None
    # Without values, only the static bounds are available.
    q, k, *rest = (jax.ShapeDtypeStruct(x.shape[len(first) :], x.dtype) for x in site.shapes)
    mask_bounds = [q.shape[1], k.shape[1], options.diagonals.min_diagonal, options.diagonals.max_diagonal]
    return float(compute_fraction([q, k, rest[0], jnp.array([mask_bounds]), *rest[2:]]))


def _describe_calls(site: CallSite, device: Device | None, arguments: Sequence[Any]) -> Iterator[Call]:
    call = functools.partial(Call, site.operation.name, site.shapes)
    if device is None:
        yield call(
            why_xla=f"It runs through XLA: JAX has no NVIDIA GPU. To plan for one, set {ARCH_VARIABLE}."
        )
    elif reason := site.get_fallback_reason(device):
        yield call(why_xla=reason)
    else:
        sequences, others = site.list_launches(device)
        launches = [launch for sequence in sequences for launch in sequence.launches]
        allocated = sum(buffer.bytes for sequence in sequences for buffer in sequence.allocations)
        if launches:
            yield call(
                tuple(
                    KernelUse(x.kernel.name, x.cta_count, x.tile, _get_skipped_fraction(site, x, arguments))
                    for x in launches
                ),
                max(allocated - sum(x.size * x.dtype.itemsize for x in site.results), 0),
            )
        for other in others:
            yield from _describe_calls(other, device, arguments)


def explain(f: Callable[..., Any], *args: Any) -> Explanation:
    """Describe the kernels that each call in `f(*args)` launches, or why it runs on the XLA fallback.

    No kernel is compiled, and only the part of `f` that masks and lengths depend on is run. A mask is
    evaluated for every score. A call in a loop is listed once, for the first iteration. Under automatic
    sharding, the sizes are the global ones.

    Args:
        f: Anything that `jax.jit` takes, including gradients.
        *args: Arrays, or `jax.ShapeDtypeStruct`s. With those, or inside `shard_map`, the skipped fraction
            reflects only the bounds that are known while tracing, and is None under a mask.

    Returns:
        A tuple that prints as a report. Each entry has `name`, `operands`, `workspace_bytes`, `why_xla`, and
        `kernels` with `name`, `blocks`, `tile` and `skipped`.

    Examples:
        >>> import jax_flash as jf
        >>> q = jnp.ones((2, 1024, 8, 64), jnp.bfloat16)
        >>> [call.name for call in explain(lambda q: jf.attention(q, q, q, causal=True), q)]
        ['attention']
    """
    device = get_target_device(get_backend()) if has_target(get_backend()) else None
    arguments = jax.tree.leaves(args)
    return Explanation(
        call for site in find_call_sites(f, *args) for call in _describe_calls(site, device, arguments)
    )
