"""A Llama-architecture model in the Hugging Face format, for inference in pure JAX."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx
from huggingface_hub import snapshot_download
from llama import SEPARATOR, Config, Llama, rotate
from transformers import PreTrainedTokenizerFast

# `(state, layer, q, k, v) -> (state, out)`, on `[tokens, heads, dim]`
Attend = Callable[[Any, jax.Array, jax.Array, jax.Array, jax.Array], tuple[Any, jax.Array]]

LAYER_WEIGHTS = {
    "attention_norm": "input_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    "feed_forward_norm": "post_attention_layernorm",
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    embedding: jax.Array
    layers: dict[str, jax.Array]  # stacked; matrices are [outputs, inputs]
    norm: jax.Array
    unembedding: jax.Array
    frequencies: jax.Array
    epsilon: float

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        """The layer count, KV head count and head dimension."""
        layers, width, _ = self.layers["k"].shape
        return layers, width // (2 * len(self.frequencies)), 2 * len(self.frequencies)

    def _normalize(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        x_fp32 = x.astype(jnp.float32)
        return (x_fp32 * jax.lax.rsqrt((x_fp32**2).mean(-1, keepdims=True) + self.epsilon)).astype(
            x.dtype
        ) * weight[None]

    def __call__(
        self, tokens: jax.Array, positions: jax.Array, attend: Attend, state: Any = None
    ) -> tuple[Any, jax.Array]:
        """Return the final state, and the hidden state of each token."""

        def layer(carry: tuple[Any, jax.Array], inputs: tuple[jax.Array, dict[str, jax.Array]]) -> Any:
            (state, x), (index, w) = carry, inputs
            h = self._normalize(x, w["attention_norm"])
            q, k, v = ((h @ w[name].T).reshape(len(x), -1, self.cache_shape[2]) for name in "qkv")
            q, k = (rotate(y, positions, self.frequencies) for y in (q, k))
            state, out = attend(state, index, q, k, v)
            x += out.reshape(len(x), -1) @ w["o"].T
            h = self._normalize(x, w["feed_forward_norm"])
            return (state, x + (jax.nn.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T), None

        return jax.lax.scan(
            layer, (state, self.embedding[tokens]), (jnp.arange(self.cache_shape[0]), self.layers)
        )[0]

    def logits(self, x: jax.Array) -> jax.Array:
        return jnp.matmul(
            self._normalize(x, self.norm), self.unembedding.T, preferred_element_type=jnp.float32
        )


def _compute_frequencies(config: dict[str, Any]) -> np.ndarray:
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    frequencies = rope.get("rope_theta", 10_000.0) ** (-np.arange(0, dim, 2) / dim)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "default":
        return frequencies
    if kind != "llama3":
        raise ValueError(f"The model scales its positions by {kind!r}, and only 'llama3' is known here.")
    revolutions = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
    return frequencies * np.interp(
        revolutions, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1]
    )


def load(name: str, dtype: Any) -> tuple[Model, PreTrainedTokenizerFast]:
    """Load from the directory `name`, or else download that model from the Hugging Face hub."""
    patterns = ["*.json", "*.jinja", "model*.safetensors"]
    directory = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=patterns))
    config = json.loads((directory / "config.json").read_text())
    if config.get("model_type") != "llama" or config.get("attention_bias") or config.get("mlp_bias"):
        raise ValueError(
            f"{name} must be a Llama without biases, but its model_type is {config.get('model_type')!r}."
        )
    stored = {
        key: x
        for file in directory.glob("model*.safetensors")
        for key, x in safetensors.numpy.load_file(file).items()
    }

    def get_weight(key: str) -> jax.Array:
        return jnp.asarray(stored[f"{key}.weight"], dtype)

    layer_indices, embedding = range(config["num_hidden_layers"]), get_weight("model.embed_tokens")
    model = Model(
        embedding,
        {
            name: jnp.stack([get_weight(f"model.layers.{n}.{key}") for n in layer_indices])
            for name, key in LAYER_WEIGHTS.items()
        },
        get_weight("model.norm"),
        embedding if config.get("tie_word_embeddings") else get_weight("lm_head"),
        jnp.asarray(_compute_frequencies(config), jnp.float32),
        config["rms_norm_eps"],
    )
    return model, PreTrainedTokenizerFast.from_pretrained(directory)


def save(model: Llama, config: Config, directory: Path) -> None:
    """Save the training example's model, with a tokenizer whose tokens are bytes."""
    state = nnx.to_pure_dict(nnx.state(model))
    weights = {
        "model.embed_tokens": state["embed"]["embedding"],
        "model.norm": state["norm"]["scale"],
        "lm_head": state["unembed"]["kernel"].T,
    }
    for n, block in state["blocks"].items():
        attention, feed_forward = block["attention"], block["feed_forward"]
        layer_weights = {name: block[name]["scale"] for name in ("attention_norm", "feed_forward_norm")}
        layer_weights |= {
            name[0]: attention[name]["kernel"].reshape(config.width, -1) for name in ("query", "key", "value")
        }
        layer_weights["o"], layer_weights["down"] = (
            attention["out"]["kernel"].reshape(-1, config.width),
            feed_forward["down"]["kernel"],
        )
        layer_weights["gate"], layer_weights["up"] = jnp.split(feed_forward["gate_and_up"]["kernel"], 2, -1)
        weights |= {f"model.layers.{n}.{key}": layer_weights[name].T for name, key in LAYER_WEIGHTS.items()}
    directory.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(
        {f"{key}.weight": np.ascontiguousarray(x) for key, x in weights.items()},
        directory / "model.safetensors",
    )
    description = {
        **{"model_type": "llama", "vocab_size": config.vocabulary, "num_hidden_layers": config.layers},
        **{"hidden_size": config.width, "intermediate_size": config.hidden, "head_dim": config.head_dim},
        **{"num_attention_heads": config.heads, "num_key_value_heads": config.kv_heads},
        **{"rope_theta": config.rope_theta, "rms_norm_eps": model.norm.epsilon},
    }
    (directory / "config.json").write_text(json.dumps(description, indent=2))
    names = [f"<0x{byte:02X}>" for byte in range(config.vocabulary)]
    byte_tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: n for n, name in enumerate(names)}, [], byte_fallback=True)
    )
    byte_tokenizer.decoder = tokenizers.decoders.ByteFallback()
    PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer, eos_token=names[SEPARATOR]).save_pretrained(
        directory
    )
