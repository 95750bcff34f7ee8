import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from tests.assertions import compute_relative_error
from tests.harness import ON_GPU

ROOT = Path(__file__).parents[2]
SHORT_RUN = "--size=small", "--experts=4", "--steps=30", "--context=64", "--text", ROOT / "LICENSE"


def train(log, flags):
    """Return the losses of a short run of the example."""
    command = [sys.executable, ROOT / "examples" / "train.py", *SHORT_RUN, *flags.split(), "--log", log]
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "16"} if "--mesh" in flags else {}
    # Compilation takes most of the time, so on a CPU only the first run is optimized.
    optimization = {"JAX_DISABLE_MOST_OPTIMIZATIONS": str(bool(flags) and not ON_GPU)}
    subprocess.run(command, env=os.environ | devices | optimization, check=True)
    return np.array(json.loads(log.read_text())["losses"])


def test_training_loss_matches_baseline(tmp_path):
    expected = train(tmp_path / "log", "")
    assert expected[-5:].mean() < 0.65 * expected[0]
    for flags, tolerance in {
        "--attention xla --plain-experts": 0.02,
        "--fp8": 0.02,
        "--mesh 2 2 2 2": 1e-3,
    }.items():
        np.testing.assert_allclose(train(tmp_path / "log", flags), expected, tolerance, err_msg=flags)


def test_serving_logits_match_reference(tmp_path):
    """More requests than slots, prompts longer than a chunk, and a prefix longer than a page."""
    import checkpoint
    import engine
    import llama
    import serve
    from flax import nnx

    config = llama.Config(
        layers=2, heads=4, kv_heads=2, head_dim=32, hidden=64, dtype="float32", packed=False
    )
    trained = llama.Llama(
        config, lambda *xs, segment_ids: jax.nn.dot_product_attention(*xs, is_causal=True), nnx.Rngs(0)
    )
    checkpoint.save(trained, config, tmp_path)
    model, tokenizer = checkpoint.load(str(tmp_path), jnp.bfloat16 if ON_GPU else jnp.float32)
    tolerance = 0.03 if ON_GPU else 1e-4
    texts = [f"All of these prompts start alike, {'and go on, ' * n}then end." for n in (3, 0, 5, 1)]
    prompts = [serve.encode(tokenizer, text) for text in texts]
    assert prompts[0] == list(texts[0].encode()) and tokenizer.decode(prompts[0]) == texts[0]
    reference_logits = np.asarray(serve.compute_reference_logits(model, np.array(prompts[0])))
    with jax.numpy_rank_promotion("allow"):
        assert (
            compute_relative_error(
                reference_logits, nnx.jit(lambda m, x: m(x)[0][0])(trained, np.array(prompts[:1]))
            )
            < tolerance
        )

    server = engine.Engine(model, slots=3, chunk=24, context=120, stop=None, keep_logits=True)
    requests = server.generate(prompts, 20)
    assert [request.tokens[:-20] for request in requests] == prompts
    assert serve.compute_logit_error(model, requests) < tolerance
    assert sorted(server.free_pages) == list(range(4 * 8))

    prompt, items = prompts[0][:40], [[7, 8], prompts[0][40:45], [9]]
    expected = np.asarray(jax.nn.log_softmax(reference_logits))[np.arange(39, 44), items[1]].sum()
    assert serve.score_items(model, prompt, items)[1] == pytest.approx(expected, rel=tolerance)


def test_mods_example_draws_attended_tiles(capsys):
    import mods

    mods.main()
    assert "193 skipped (.), 37 partial (+), 26 full (#)" in capsys.readouterr().out
    # With equal scores and one-hot values by key tile, `out` is positive in the tiles that are not skipped.
    mask_mod, tile_count = mods.MASKS["packed documents"], mods.TOKENS // mods.TILE
    v = np.eye(tile_count, dtype=jnp.bfloat16).repeat(mods.TILE, 0)[:, None]
    out = np.asarray(jf.attention(0 * v, v, v, mask_mod=mask_mod), np.float32)
    is_drawn = np.array([row.split() for row in mods.draw_tiles(mask_mod).splitlines()[:-1]]) != "."
    np.testing.assert_array_equal(out.reshape(tile_count, mods.TILE, tile_count).any(1), is_drawn)


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.stem)
def test_benchmarks_import(path):
    pattern = r"(?m)^(?:import|from) (?:benchmarks(?:\.| import ))?(torch|matplotlib)(?:_runner)?\b"
    for dependency in re.findall(pattern, path.read_text()):
        pytest.importorskip(dependency)
    assert importlib.import_module(f"benchmarks.{path.stem}").__doc__
