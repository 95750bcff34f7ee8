"""Trains a small byte-level language model through jax_flash, and prints a sample from it.

python examples/train.py                      # on the source of Python's standard library
python examples/train.py --text book.txt
python examples/train.py --attention cudnn    # the same run on cuDNN, to compare
python examples/train.py --experts 16 --fp8
JAX_NUM_CPU_DEVICES=8 python examples/train.py --experts 4 --mesh 1 2 2 2
"""

import argparse
import json
import math
import sysconfig
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import parallel
from flax import nnx
from llama import SEPARATOR, Attend, Config, Llama
from tqdm import tqdm


def attend_with_jax_nn(implementation: Any, *operands: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    mask = None if segment_ids is None else segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    q, k, v = operands
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation=implementation)


ATTENTION: dict[str, Attend] = {
    "jax_flash": parallel.attend,
    "cudnn": partial(attend_with_jax_nn, "cudnn"),
    "xla": partial(attend_with_jax_nn, "xla"),
}


@dataclass(frozen=True)
class Run:
    model: Config
    batch: int
    context: int
    steps: int
    learning_rate: float


RUNS = {
    "small": Run(Config(layers=2, heads=4, kv_heads=2, head_dim=32, hidden=256), 8, 128, 900, 5e-3),
    "large": Run(Config(layers=6, heads=8, kv_heads=2, head_dim=128, hidden=2816), 4, 8192, 600, 1e-3),
}
IMBALANCE_PENALTY = 0.01


def read_text(path: Path | None) -> np.ndarray:
    """A document ends with its file, or at two blank lines."""
    files = [path] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return np.frombuffer(
        b"\n\n\n".join(file.read_bytes() for file in files).replace(b"\n\n\n", bytes([10, 10, SEPARATOR])),
        np.uint8,
    )


def sample_batches(text: np.ndarray, run: Run, seed: int) -> Iterator[np.ndarray]:
    windows = np.lib.stride_tricks.sliding_window_view(text, run.context + 1)
    rng = np.random.default_rng(seed)
    for _ in range(run.steps):
        yield windows[rng.integers(len(windows), size=run.batch)].astype(np.int32)


def train(model: Llama, text: np.ndarray, run: Run, seed: int) -> tuple[list[float], float]:
    """Updates the model. Returns every step's loss, and the seconds that a step takes."""
    graph, weights = nnx.split(model)
    schedule = optax.warmup_cosine_decay_schedule(0, run.learning_rate, run.steps // 10, run.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))

    def objective(weights: nnx.State, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, imbalance = nnx.merge(graph, weights)(tokens[:, :-1])
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
        return loss + IMBALANCE_PENALTY * imbalance, loss

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: nnx.State, state: optax.OptState, tokens: jax.Array) -> tuple:
        gradients, loss = jax.grad(objective, has_aux=True)(weights, tokens)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    state, losses, times = jax.jit(optimizer.init)(weights), [], []
    for tokens in (
        progress := tqdm(sample_batches(text, run, seed), total=run.steps, unit="step", mininterval=0.5)
    ):
        weights, state, loss = step(weights, state, tokens)
        losses.append(loss)
        if len(losses) > 1:  # waiting for the step before this one keeps the device busy
            previous_loss = float(losses[-2])
            times.append(time.perf_counter())
            speed = run.batch * run.context / np.median(np.diff(times[-10:])) if len(times) > 1 else 0
            progress.set_postfix_str(f"loss {previous_loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
    nnx.update(model, weights)
    return [float(loss) for loss in losses], float(np.median(np.diff(times)))


def sample(
    model: Llama, prompt: jax.Array, key: jax.Array, length: int, temperature: float = 0.7
) -> jax.Array:
    def extend(position: jax.Array, tokens: jax.Array) -> jax.Array:
        logits = model(tokens[None])[0][0, position - 1] / temperature
        return tokens.at[position].set(jax.random.categorical(jax.random.fold_in(key, position), logits))

    return jax.lax.fori_loop(len(prompt), length, extend, jnp.pad(prompt, (0, length - len(prompt))))


def parse_arguments() -> tuple[argparse.Namespace, Run]:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--attention", choices=ATTENTION, default="jax_flash")
    parser.add_argument(
        "--experts", type=int, default=0, help="make every feed-forward layer this many experts"
    )
    parser.add_argument("--no-packing", action="store_true", help="let attention cross between documents")
    expert_flags = parser.add_mutually_exclusive_group()
    expert_flags.add_argument("--fp8", action="store_true", help="run the experts' GEMMs in FP8")
    expert_flags.add_argument("--plain-experts", action="store_true", help="run them by jax.lax.ragged_dot")
    parser.add_argument(
        "--size", choices=RUNS, default="large" if on_gpu else "small", help="default: %(default)s"
    )
    sizes = "batch", "context", "steps"
    for name in sizes:
        parser.add_argument(f"--{name}", type=int, help="default: that of the size")
    parser.add_argument("--mesh", type=int, nargs=4, metavar=parallel.AXES, help="devices along each axis")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="write the losses and the time of a step here, as JSON")
    parser.add_argument("--save", type=Path, help="write the model to this directory, for serve.py")
    arguments = parser.parse_args()

    run = RUNS[arguments.size]
    dtype = "bfloat16" if on_gpu else "float32"  # CPUs emulate bfloat16
    expert_options = {name: getattr(arguments, name) for name in ("experts", "fp8", "plain_experts")}
    model = replace(run.model, dtype=dtype, packed=not arguments.no_packing, **expert_options)
    run = replace(
        run, model=model, **{name: n for name in sizes if (n := getattr(arguments, name)) is not None}
    )
    if run.steps < 3 or run.batch < 1 or run.context < 2:
        parser.error("there must be at least 3 steps, a batch of 1 and a context of 2")
    if any(expert_options.values()) and model.experts < model.top_k:
        parser.error(f"expert layers and their flags need --experts of at least {model.top_k}")
    if arguments.mesh:
        data, tensor, context, expert = arguments.mesh
        if min(arguments.mesh) < 1 or math.prod(arguments.mesh) > jax.device_count():
            parser.error(
                f"--mesh needs positive sizes whose product is at most the {jax.device_count()} devices"
            )
        if (
            run.batch % (data * expert)
            or model.kv_heads % tensor
            or run.context % (2 * context * tensor)
            or model.experts % expert
        ):
            parser.error(
                f"data * expert must divide the batch ({run.batch}), tensor KV heads ({model.kv_heads}), "
                f"2 * context * tensor the context ({run.context}), and expert the experts ({model.experts})"
            )
        if context > 1 and arguments.attention != "jax_flash":
            parser.error("only --attention jax_flash can split the context")
    if model.experts and arguments.save:
        parser.error("--save writes the Llama format, which has no expert layers")
    if arguments.text and not (arguments.text.is_file() and arguments.text.stat().st_size > run.context):
        parser.error(f"--text must be a file longer than the context of {run.context} bytes")
    return arguments, run


def main() -> None:
    arguments, run = parse_arguments()
    text = read_text(arguments.text)
    model = nnx.jit(lambda: Llama(run.model, ATTENTION[arguments.attention], nnx.Rngs(arguments.seed)))()
    size = sum(x.size for x in jax.tree.leaves(nnx.state(model)))
    print(
        f"{size / 1e6:.1f}M parameters, {len(text) / 1e6:.1f} MB of text, on {jax.devices()[0].device_kind}"
    )

    with parallel.shard_model(model, arguments.mesh):
        losses, seconds = train(model, text, run, arguments.seed)
    print(f"loss {losses[0]:.3f} -> {np.mean(losses[-10:]):.3f}")
    print(f"{seconds * 1e3:.1f} ms a step, {run.batch * run.context / seconds:,.0f} tokens/s")
    if arguments.log:
        arguments.log.write_text(json.dumps({"losses": losses, "seconds_per_step": seconds}))
    if arguments.save:
        from checkpoint import save  # takes seconds to import

        save(model, run.model, arguments.save)

    length = min(run.context, 512)
    prompt = text[: min(16, length - 1)] if arguments.text else np.frombuffer(b"def "[: length - 1], np.uint8)
    sample_tokens = nnx.jit(partial(sample, length=length))
    tokens = sample_tokens(model, prompt.astype(np.int32), jax.random.key(arguments.seed))
    sample_bytes = np.asarray(tokens, np.uint8).tobytes().replace(bytes([SEPARATOR]), b"\n")
    print(f"\n{sample_bytes.decode(errors='replace')}")


if __name__ == "__main__":
    main()
