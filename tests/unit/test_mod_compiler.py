"""Compiled mods against JAX's evaluation: both the scalar program in XLA, and its CUDA source on the host."""

import ctypes
import functools
import random
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_flash as jf
from jax_flash._cuda.kernel import get_c_type
from jax_flash._scalar import codegen
from jax_flash._scalar.ranges import emit_range_statements
from jax_flash._scalar.tracing import Captures, ScalarFunction
from tests.harness import jit_on_cpu, needs_kernels, run_kernels

RNG = np.random.default_rng(0)
TABLE, IDS = RNG.standard_normal((3, 7)).astype(np.float32), RNG.integers(-9, 9, 11).astype(np.int32)
INPUTS = {
    "s": RNG.standard_normal(200).astype(np.float32),
    **{n: RNG.integers(-40, 40, 200).astype(np.int32) for n in "ij"},
}


def get_table():
    return jnp.asarray(TABLE)


# Each rule's key is the kinds of its result and its arguments: float, integer or boolean.
RULES = {
    "fff": [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum, jnp.logaddexp, lambda a, b: a / (1 + b * b), lambda a, b: jnp.arctan2(a, 1 + abs(b))],
    "ff": [jnp.tanh, jnp.sin, jnp.cos, jnp.abs, jnp.negative, jax.nn.sigmoid, jax.nn.relu, jax.nn.softplus, jax.nn.gelu, lax.erf, lax.erfc, functools.partial(jax.nn.gelu, approximate=False), lax.stop_gradient,
           lambda x: jnp.exp(-x * x), lambda x: jnp.log1p(x**2), lambda x: jnp.sqrt(1 + x * x), lambda x: (1 + abs(x)) ** -1.5, lambda x: jnp.clip(x, -0.5, 0.7), lambda x: jnp.exp2(-abs(x)),
           jnp.arcsinh, jnp.arctan, lambda x: jnp.log2(2 + x * x), lambda x: jnp.log10(2 + abs(x)), lambda x: jnp.cbrt(1 + x * x), lambda x: jnp.arccosh(2 + x * x),
           *(lambda x, f=f: f(x / (2 + 2 * abs(x))) for f in (jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.tan, jnp.sinh, jnp.cosh, jnp.expm1))],
    "fi": [lambda n: (n % 13).astype(np.float32) / 8, lambda n: get_table()[1][n], lambda n: jnp.take(get_table(), n, mode="clip"), lambda n: (2 * get_table()).T[n].sum(),
           lambda n: jnp.take(get_table()[0], n, fill_value=0.5), lambda n: (n % 999 * 0.37).astype(jnp.bfloat16).astype(np.float32) / 256],
    "fii": [lambda m, n: get_table()[m, n], lambda m, n: get_table()[::-1, 1:6:2][m, n], lambda m, n: get_table().reshape(7, 3).at[m, n].get(mode="fill", fill_value=1)],
    "fbff": [jnp.where],
    "iii": [jnp.add, jnp.subtract, jnp.multiply, lambda m, n: m // (n | 1), lambda m, n: lax.div(m, n | 1), jnp.remainder, lax.rem, jnp.minimum, jnp.bitwise_xor, jnp.bitwise_and, jnp.left_shift, jnp.right_shift, lax.shift_right_logical],
    "ii": [jnp.abs, jnp.sign, jnp.invert, lax.population_count, lax.clz, lambda n: n * 2**27, lambda n: jnp.asarray(IDS)[n], lambda n: n.astype(np.uint8).astype(np.int32), lambda n: (n.astype(np.int8) * 9).astype(np.int32), lambda n: jnp.round(n / 2).astype(np.int32), lambda n: jnp.array([3, 1, 4])[n]],
    "bii": [jnp.less, jnp.equal, jnp.greater_equal, lambda m, n: m.astype(np.uint32) < n.astype(np.uint32), lambda m, n: (jnp.stack([m, n]) > 0).any()],
    "bbb": [jnp.logical_and, jnp.logical_or, jnp.logical_xor],
    "bb": [jnp.logical_not],
}  # fmt: skip


def sample_expression(rng, kind, depth):
    if depth == 0 and kind != "b":
        name = "s" if kind == "f" else rng.choice("ij")
        return lambda **inputs: inputs[name]
    kinds, rule = rng.choice(
        [(k, rule) for k, rules in RULES.items() for rule in rules if k[0] == kind and (depth or k == "bii")]
    )
    parts = [sample_expression(rng, x, max(depth - 1, 0)) for x in kinds[1:]]
    return lambda **inputs: rule(*(part(**inputs) for part in parts))


def trace_function(function, dtype=np.float32):
    captures = Captures()
    inlined = captures.inline_function("mod", function, [dtype, np.int32, np.int32])
    return ScalarFunction.from_callable("mod", inlined, s=dtype, i=np.int32, j=np.int32), captures


def run_on_host(directory, programs, radius=None):
    """Compile the programs' CUDA source with g++, and yield the outputs of each for INPUTS.

    With `radius`, the two outputs are the bounds of the result, for i and j up to that much larger.
    """
    source = (
        '#include "common/range_math.cuh"\n#include "common/scalar_math.cuh"\nusing namespace jax_flash;\n'
    )
    for index, (program, arrays) in enumerate(programs):

        def read(array, index, arrays=arrays):
            offset = "0"
            for i, size in zip(index, arrays[array].shape, strict=True):
                offset = f"({offset}) * {size} + clamp({i}, 0, {size - 1})"
            return f"((const {get_c_type(arrays[array].dtype)}*)arrays[{array}])[{offset}]"

        body, outputs = codegen.emit_statements(program, read)
        if radius is not None:
            statements, (result,) = emit_range_statements(program, ("i", "j"))
            body += f"const ValueRange i_range{{i, i + {radius}}}, j_range{{j, j + {radius}}};"
            body, outputs = body + statements, [f"{result}.low", f"{result}.high"]
        stores = "".join(f"out[{n}] = {name};" for n, name in enumerate(outputs))
        source += f'extern "C" void f{index}(float s, int i, int j, void** arrays, double* out) {{\n{body}{stores}}}\n'
    kernels = Path(jf.__file__).with_name("kernels")
    command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{kernels}", "-xc++", "-"]
    subprocess.run([*command, "-o", directory / "mods.so"], input=source, text=True, check=True)
    library = ctypes.CDLL(directory / "mods.so")
    for index, (program, arrays) in enumerate(programs):
        arrays = [np.ascontiguousarray(x) for x in arrays]
        pointers, out = (
            np.array([x.ctypes.data for x in arrays], np.uint64),
            np.zeros((200, len(program.outputs) if radius is None else 2)),
        )
        for row, s, i, j in zip(out, *INPUTS.values(), strict=True):
            library[f"f{index}"](ctypes.c_float(s), int(i), int(j), pointers.ctypes, row.ctypes)
        yield out.T


def check_against_jax(directory, kind, formulas):
    """Check each formula as a scalar program and as CUDA source. Floats also have their derivatives checked."""
    programs, expected = [], []
    for label, formula in formulas.items():

        def function(s, i, j, formula=formula):
            return formula(s=s, i=i, j=j)

        compiled, captures = trace_function(function)
        program = compiled.trace_derivative([]).program if kind == "f" else compiled.program

        def run_program_and_jax(s, i, j, function=function, program=program, captures=captures):
            actual = program([jnp.asarray(x) for x in captures.arrays], s=s, i=i, j=j)
            return actual, jax.vmap(jax.value_and_grad(function) if kind == "f" else function)(s, i, j)

        actual, exact = (
            np.array(jnp.broadcast_arrays(INPUTS["i"], *jax.tree.leaves(x))[1:], float)
            for x in jit_on_cpu(run_program_and_jax)(*INPUTS.values())
        )
        np.testing.assert_allclose(actual, exact, rtol=1e-5 * (kind == "f"), atol=1e-5, err_msg=label)
        programs.append((program, captures.arrays))
        expected.append(exact)
    for label, actual, exact in zip(formulas, run_on_host(directory, programs), expected, strict=True):
        np.testing.assert_allclose(actual, exact, rtol=1e-4 * (kind == "f"), atol=1e-4, err_msg=label)


@pytest.mark.parametrize("kind", "fib")
def test_random_expressions(tmp_path, kind):
    formulas = {f"seed {seed}": sample_expression(random.Random(seed), kind, depth=3) for seed in range(30)}
    check_against_jax(tmp_path, kind, formulas)


@pytest.mark.parametrize("kind", "ib")
def test_ranges_contain_every_value(tmp_path, kind):
    formulas = [sample_expression(random.Random(seed), kind, 1 + seed % 3) for seed in range(60)]
    traced = [trace_function(lambda s, i, j, f=f: f(s=s, i=i, j=j)) for f in formulas]
    programs = [(function.program, captures.arrays) for function, captures in traced]
    offsets = np.int32(np.indices((4, 4)).reshape(2, -1, 1))
    inputs = {
        "s": INPUTS["s"][None],
        "i": INPUTS["i"][None] + offsets[0],
        "j": INPUTS["j"][None] + offsets[1],
    }
    evaluate = jit_on_cpu(
        lambda inputs: [
            program(jax.tree.map(jnp.asarray, arrays), **inputs)[0] for program, arrays in programs
        ]
    )
    bounded_count = 0
    for values, (low, high) in zip(
        jax.device_get(evaluate(inputs)), run_on_host(tmp_path, programs, radius=3), strict=True
    ):
        assert ((low <= values) & (values <= high)).all()
        bounded_count += np.median(high - low) < (1 if kind == "b" else 2**20)
    assert bounded_count > 5  # The full range would pass the check above.


def test_every_function_of_floats(tmp_path):
    formulas = {f"rule {n}": lambda s, i, j, rule=rule: rule(s) for n, rule in enumerate(RULES["ff"])}
    check_against_jax(tmp_path, "f", formulas)


@pytest.mark.skipif(not hasattr(lax, "polynomial"), reason="needs a newer JAX")
def test_polynomials(tmp_path):
    formulas = {
        "polynomial": lambda s, i, j: lax.polynomial(s, [0.5, get_table()[0, i], s, -0.25]),
        "fmuladd": lambda s, i, j: lax.fmuladd(s, get_table()[i], get_table()[j]).sum(),
    }
    check_against_jax(tmp_path, "f", formulas)


def test_idioms_on_small_arrays(tmp_path):
    def unpack_row(s, i, j):
        x, y, z = get_table().T[i]
        return s * x + y - z

    formulas = {
        "unpacking": unpack_row,
        "split": lambda s, i, j: s * jnp.split(get_table(), [2, 3], 1)[2][i, j],
        "dot": lambda s, i, j: (s * get_table()[i]) @ get_table()[j],
        "layers": lambda s, i, j: jax.nn.gelu((s + get_table()[:, i]) @ get_table()) @ get_table()[j],
        "batched": lambda s, i, j: (
            s * jnp.einsum("ab,cb,db->bcd", get_table(), get_table(), get_table()[:2])[i, j, 1]
        ),
        "distance": lambda s, i, j: jnp.linalg.norm(s + get_table()[:, i] - get_table()[:, j]),
        "iota": lambda s, i, j: s * jnp.arange(9.0)[i] + (jax.nn.one_hot(j % 7, 7) * get_table()[0]).sum(),
        "joined": lambda s, i, j: s * jnp.concatenate([get_table()[0], get_table()[2, :3]])[i],
        "unsigned": lambda s, i, j: s * get_table()[0, i.astype(np.uint32)],
        "bits": lambda s, i, j: s * (lax.bitcast_convert_type(i.astype(np.float32), np.int32) >> 23),
    }
    check_against_jax(tmp_path, "f", formulas)


def test_searches_and_cumulative_reductions(tmp_path):
    edges = np.array([-1.5, -0.25, 0, 0, 0.5, 2], np.float32)

    def get_row_with_nan(i):
        return jnp.where(jnp.arange(7) == i, jnp.nan, get_table()[0])

    formulas = {
        "select": lambda s, i, j: jnp.select([i > 9, j > 0, s > 0], [s, 2 * s, s * s], -s),
        "piecewise": lambda s, i, j: jnp.piecewise(s, [s < 0, s > 1], [jnp.sin, jnp.cos, 3.0]),
        "searchsorted": lambda s, i, j: s * jnp.searchsorted(edges, s * (i % 3), side="right"),
        "long search": lambda s, i, j: s * jnp.searchsorted(jnp.asarray(np.arange(-999, 999, 3)), i * j),
        "digitize": lambda s, i, j: s * jnp.digitize(s, edges),
        "interp": lambda s, i, j: jnp.interp(s, jnp.arange(-3.0, 4.0), get_table()[i]),
        "argmax": lambda s, i, j: s * jnp.argmax(s * get_table(), 1)[j] + jnp.argmax(get_row_with_nan(i)),
        "argmin": lambda s, i, j: s * jnp.argmin(jnp.asarray(IDS) * i % 3) + jnp.argmin(get_row_with_nan(j)),
        "cumsum": lambda s, i, j: jnp.cumsum(s * get_table(), 1)[i, j] + jnp.cumprod(s + get_table()[0])[2],
        "reversed": lambda s, i, j: lax.cummax(s * get_table(), 1, reverse=True)[i].sum(),
        "pad": lambda s, i, j: lax.pad(s * get_table(), s, [(1, 2, 0), (-1, 3, 2)])[i, j],
        "reflect": lambda s, i, j: s * jnp.pad(get_table()[0], 3, mode="reflect")[i],
    }
    check_against_jax(tmp_path, "f", formulas)


def test_conditionals_and_loops(tmp_path):
    def scan_rows(s, i, j):
        carry, outputs = lax.scan(
            lambda c, column: (jnp.tanh(c[::-1] + s * column), c.sum()),
            jnp.ones(3),
            get_table().T,
            reverse=True,
        )
        return carry[i] + outputs[j]

    formulas = {
        "cond": lambda s, i, j: lax.cond(i > j, lambda: s * get_table()[i], lambda: get_table()[j] - s)[j],
        "switch": lambda s, i, j: lax.switch(i // 9, [jnp.sin, jnp.cos, jnp.square], s),
        "fori_loop": lambda s, i, j: lax.fori_loop(0, 64, lambda n, x: x / 2 + jnp.sin(s + n) / 4, s),
        "scan": scan_rows,
    }
    check_against_jax(tmp_path, "f", formulas)


def test_untaken_branch_has_zero_gradient():
    function, _ = trace_function(lambda s, i, j: lax.cond(s > 0, jnp.sqrt, jnp.negative, s))
    program = function.trace_derivative([]).program
    values, derivatives = program([], s=jnp.array([-4.0, 4.0]))
    np.testing.assert_array_equal([values, derivatives], [[4, 2], [-1, 0.25]])


@pytest.mark.parametrize(
    ("operation", "mod"),
    [
        ("sort", lambda s, i, j: jnp.sort(s * get_table()[0])[i]),
        ("sort", lambda s, i, j: jnp.sort(s + get_table()[1])[j]),  # JAX has cached the trace of this `sort`.
        ("a loop with a traced trip count", lambda s, i, j: lax.fori_loop(0, i, lambda _, x: x * x, s)),
        ("a loop of 65 iterations", lambda s, i, j: lax.fori_loop(0, 65, lambda _, x: x * x, s)),
        ("lgamma", lambda s, i, j: 2 * lax.cond(i > j, lambda: lax.lgamma(s), lambda: s)),
    ],
)
def test_error_names_operation_and_source_line(operation, mod):
    line_number = mod.__code__.co_firstlineno
    with pytest.raises(ValueError, match=f"`{operation}` at .*test_mod_compiler.py:{line_number}:"):
        trace_function(mod)


@needs_kernels
def test_every_float_rule_in_kernel():
    """With one key, `lse` equals the mod's result. Each head runs one rule."""
    rules = [
        (kinds, rule) for kinds, x in RULES.items() for rule in x if kinds[0] != "b" and "b" not in kinds
    ]

    def mod(s, b, h, p, j):
        p -= j
        inputs = {"f": [(p - 100) / 31, (p % 17 - 8) / 5], "i": [p % 50 - 25, p % 37 - 3]}
        results = [rule(*inputs[kinds[1]][: len(kinds) - 1]) for kinds, rule in rules]
        return lax.select_n(
            h, *((x if x.dtype == np.float32 else x % 1009).astype(np.float32) for x in results)
        )

    q, k = np.zeros((200, len(rules), 8), jnp.bfloat16), np.zeros((1, 1, 8), jnp.bfloat16)
    lse = run_kernels(lambda q, k: jf.attention(q, k, k, score_mod=mod, q_offset=0, return_lse=True)[1], q, k)
    exact = jit_on_cpu(jnp.vectorize(mod))(0.0, 0, *np.ogrid[:200, : len(rules)][::-1], 0)
    np.testing.assert_allclose(lse, exact, rtol=2**-10, atol=1e-5)  # the hardware's tanh has 11 bits


def test_program_equality_ignores_captured_values():
    def trace_program(values, constant):
        return trace_function(lambda s, i, j: s * jnp.asarray(values)[i] + constant)[0]

    assert trace_program(TABLE[0], 1.0) == trace_program(TABLE[1], 1.0) != trace_program(TABLE[0], 2.0)


def test_custom_jvp_is_preserved():
    double_derivative = jax.custom_jvp(lambda x: x)
    double_derivative.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))
    derivative = trace_function(lambda s, i, j: double_derivative(s))[0].trace_derivative([])
    assert derivative.program([], s=jnp.float32(5)) == [5, 2]


def draw_mask(mask_mod, q_length):
    """Read the mask from attention: with equal scores and one-hot values, the output equals the mask."""
    x, values = np.zeros((q_length, 1, 1), np.float32), np.eye(q_length, dtype=np.float32)[:, None]
    out = jit_on_cpu(lambda x, v: jf.attention(x, x, v, mask_mod=mask_mod))(x, values)
    return ["".join(".#"[int(p > 0)] for p in row[0]) for row in np.asarray(out)]


@pytest.mark.parametrize(
    ("mask_mod", "pattern"),
    [
        (jf.mods.prefix_lm([2]), "##.. ##.. ###. ####"),
        (jf.mods.chunked(3), "###. ###. ###. ...#"),
        (jf.mods.block_sparse([[True, False], [True, True]], (3, 2)), "##.. ##.. ##.. ####"),
        (jf.mods.multi_item(1, [0, 1, 2, 0, 1]), "#..... #..... #.#... #.##.. #..... #....#"),
        (jf.mods.tree(np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool), 1), "#... ##.. ###. ##.#"),
        (
            jf.mods.neighborhood((2, 4), (1, 3)),
            "###..... ###..... .###.... .###.... ....###. ....###. .....### .....###",
        ),
        (jf.mods.packed_bits(np.array([[1], [6], [0]], np.uint8)), "#.. .## ..."),
        (jf.mods.and_masks(jf.mods.chunked(2), jf.mods.prefix_lm(0)), "#.. ##. ..#"),
        (jf.mods.or_masks(jf.mods.chunked(2), jf.mods.prefix_lm(0)), "##. ##. ###"),
    ],
)
def test_builtin_mask_mods(mask_mod, pattern):
    assert draw_mask(mask_mod, len(pattern.split())) == pattern.split()
