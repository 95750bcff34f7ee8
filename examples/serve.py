"""Serves a Llama-architecture checkpoint through jax_flash, and then scores some answers against one prompt.

python examples/serve.py                          # SmolLM2-135M-Instruct, from the Hugging Face hub
python examples/serve.py --check "Why is the sky blue?"
python examples/train.py --save tiny && python examples/serve.py --model tiny "def " "class "
"""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from checkpoint import Model, load
from engine import Engine, Request

import jax_flash as jf

PROMPTS = [
    "What is the capital of France?",
    "Write a haiku about rain.",
    "In two sentences, what does a compiler do?",
    "Name three fruits that are yellow.",
    "I have flour, eggs, milk and a little butter, and twenty minutes before I leave. What can I cook?",
    "Write a Python function that reverses a string.",
]
QUESTION, ANSWERS = "The largest planet in the solar system is", [" Jupiter.", " Mars.", " a teapot."]


def score_items(model: Model, prompt: list[int], items: Sequence[list[int]]) -> list[float]:
    """Return each item's log-probability after the prompt. Items share a sequence, masked from each other."""
    prefix = prompt[:-1]
    # After its masked delimiter, each item repeats the prompt's last token, which predicts its first.
    parts = [[0, prompt[-1], *item[:-1]] for item in items]
    item_positions = np.concatenate([np.arange(len(part)) for part in parts])
    mask = jf.mods.multi_item(len(prefix), item_positions)

    def attend(_: None, layer: jax.Array, *operands: jax.Array) -> tuple[None, jax.Array]:
        return None, jf.attention(*operands, mask_mod=mask)

    @jax.jit
    def log_probabilities(model: Model, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(
            model.logits(model(tokens, positions, attend)[1][len(prefix) :][item_positions > 0])
        )

    positions = np.concatenate([np.arange(len(prefix)), len(prefix) - 1 + item_positions])
    table = np.asarray(log_probabilities(model, np.concatenate([prefix, *parts]).astype(np.int32), positions))
    chosen = table[np.arange(len(table)), np.concatenate(items)]
    return [
        float(item_scores.sum())
        for item_scores in np.split(chosen, np.cumsum([len(item) for item in items])[:-1])
    ]


@jax.jit
def compute_reference_logits(model: Model, tokens: jax.Array) -> jax.Array:
    def attend(_: None, layer: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[None, jax.Array]:
        return None, jax.nn.dot_product_attention(q, k, v, is_causal=True)

    return model.logits(model(tokens, jnp.arange(len(tokens)), attend)[1])


def compute_logit_error(model: Model, requests: Sequence[Request]) -> float:
    """Return the RMS error of the generated logits against `jax.nn`, relative to their standard deviation."""
    longest, errors = max(len(request.tokens) for request in requests), []
    for request in requests:
        end = len(request.tokens) - 1
        logits = compute_reference_logits(model, np.pad(request.tokens, (0, longest - end - 1)))
        expected = np.asarray(logits)[end - len(request.logits) : end]
        errors.append(np.sqrt(np.mean((request.logits - expected) ** 2) / expected.var(-1).mean()))
    return float(np.max(errors))


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(prompt)
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a directory"
    )
    parser.add_argument("--new-tokens", type=int, default=64, help="the most to generate for a prompt")
    parser.add_argument("--slots", type=int, default=4, help="the requests that run at once")
    parser.add_argument("--chunk", type=int, default=32, help="the most tokens in a step")
    parser.add_argument("--check", action="store_true", help="compare the logits with jax.nn's")
    arguments = parser.parse_args()
    if min(arguments.new_tokens, arguments.slots, arguments.chunk) < 1 or not all(arguments.prompts):
        parser.error("--new-tokens, --slots and --chunk must be at least 1, and no prompt can be empty")

    on_gpu = jax.default_backend() == "gpu"
    model, tokenizer = load(arguments.model, jnp.bfloat16 if on_gpu else jnp.float32)  # CPUs emulate bfloat16
    prompts = [encode(tokenizer, prompt) for prompt in arguments.prompts]
    context = max(map(len, prompts)) + arguments.new_tokens
    engine = Engine(
        model,
        slots=arguments.slots,
        chunk=arguments.chunk,
        context=context,
        stop=tokenizer.eos_token_id,
        keep_logits=arguments.check,
    )
    start = time.perf_counter()
    requests = engine.generate(prompts, arguments.new_tokens)
    seconds = time.perf_counter() - start
    answers = [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]
    for prompt, answer in zip(arguments.prompts, answers, strict=True):
        print(f"> {prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    generated = sum(map(len, answers))
    print(f"{generated} tokens at {generated / seconds:,.0f} tokens/s, on {jax.devices()[0].device_kind}")
    if arguments.check:
        print(
            f"The logits differ from jax.nn's by {compute_logit_error(model, requests):.1e} of their spread."
        )

    print(f"\n{QUESTION}")
    items = [tokenizer.encode(answer, add_special_tokens=False) for answer in ANSWERS]
    for text, score in zip(ANSWERS, score_items(model, tokenizer.encode(QUESTION), items), strict=True):
        print(f"{score:8.2f}{text}")


if __name__ == "__main__":
    main()
