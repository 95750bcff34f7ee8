"""Generates the CUDA functions and parameters of a call's mods. `attention/mods.cuh` describes them."""

import functools
import math
from collections.abc import Sequence

from jax_flash._attention.options import Options
from jax_flash._attention.problem import Problem
from jax_flash._cuda.kernel import Constant, GeneratedCode, get_c_type
from jax_flash._cuda.parameters import (
    BatchStrides,
    Buffer,
    Parameter,
    make_batch_strides,
    make_matrix_tensor_map,
)
from jax_flash._scalar import codegen
from jax_flash._scalar.ir import Instruction, ScalarProgram
from jax_flash._scalar.ranges import emit_range_statements
from jax_flash._scalar.tracing import Derivative

_FUNCTION = """INLINE {result} {name}(const Params& params, const ScoreCoord& coord{extra_parameters}) {{
  [[maybe_unused]] const auto [vmap_index, b, h, i, j] = coord;
  __builtin_assume(b >= 0 && h >= 0 && i >= 0 && j >= 0);
{body}  return {value};
}}
"""
_DERIVATIVE = """using GradientOffset = {offset_type};
constexpr int kSiteCount = {site_count}, kTiledSite = {tiled_site};
{function}INLINE GradientBuffers get_gradient_buffers(const Params& params, int site) {{
{buffers}  return {{}};
}}
"""
_SCORE_PARAMETERS = ", float s, const RelativePositionTerms& relative, float bias"
_RANGE_PARAMETERS = ", ValueRange h_range, ValueRange i_range, ValueRange j_range"
_GRADIENT_COPY_COUNT, _MAX_COPIED_ELEMENTS = 32, 2**16


def _select_index_type(size: int) -> str:
    return "int" if size < 2**31 else "int64_t"


class KernelMods:
    """The constants, parameters and generated source that all attention kernels of one call share."""

    def __init__(self, problem: Problem, options: Options, arrays: Sequence[Buffer]) -> None:
        self.problem, self.mods, self.arrays = problem, options.mods, arrays
        mods, self.vmap_shape = self.mods, problem.batch_shape[:-1]
        self.constants: dict[str, Constant] = {
            "has_score_mod": bool(mods.score),
            "has_mask": bool(mods.mask),
            "has_dropout": bool(mods.dropout),
            "has_mods": bool(mods),
            "is_varlen": options.is_varlen,
        }
        self.parameters: dict[str, Parameter] = {"dropout_scale": 1 / (1 - mods.dropout_rate)}
        self._fields = ""
        for index, array in enumerate(arrays):
            name, shape = f"array{index}", self._get_unbatched_shape(index) or (1,)
            strides = BatchStrides.from_shapes(array.shape[: len(self.vmap_shape)], self.vmap_shape)
            self.parameters |= {name: array, f"{name}_vmap": strides, f"{name}_shape": shape}
            self._fields += (
                f"const {get_c_type(array.dtype)}* {name};\n"
                f"BatchStrides<{len(strides.sizes)}> {name}_vmap;\n"
                f"int {name}_shape[{len(shape)}];\n"
            )

    def _get_unbatched_shape(self, array_index: int) -> tuple[int, ...]:
        return self.arrays[array_index].shape[len(self.vmap_shape) :]

    def _emit_offset(self, index_type: str, array_index: int, vmap_index: str, indices: Sequence[str]) -> str:
        if not isinstance(self.mods.array_labels[array_index], str):
            # A user's array is replicated on every device, and the indices are already clamped.
            axes = zip(self._get_unbatched_shape(array_index), indices, strict=True)
            return functools.reduce(
                lambda offset, axis: f"({offset} * {axis[0]} + {axis[1]})",
                axes,
                f"{index_type}({vmap_index})",
            )
        arguments = f"{vmap_index}, params.array{array_index}_shape, {', '.join(indices) or '0'}"
        return f"compute_element_offset<{index_type}>({arguments})"

    def _emit_load(self, array_index: int, indices: Sequence[str]) -> str:
        array, index_type = f"params.array{array_index}", _select_index_type(self.arrays[array_index].size)
        offset = self._emit_offset(index_type, array_index, f"{array}_vmap(vmap_index)", indices)
        return f"load_read_only({array} + {offset})"

    def _emit_function(
        self, result: str, name: str, program: ScalarProgram | None, default: str, extra_parameters: str = ""
    ) -> str:
        """Emit a function that returns the outputs of `program`, or `default` if there are none."""
        body, outputs = "", [default]
        if program and program.outputs:
            body, outputs = codegen.emit_statements(program, self._emit_load)
        value = f"{{{', '.join(outputs)}}}" if result == "RelativePositionTerms" else outputs[0]
        return _FUNCTION.format(
            result=result, name=name, extra_parameters=extra_parameters, body=body, value=value
        )

    def _emit_mask_bounds(self, mask: ScalarProgram | None) -> str:
        body, outputs = "", ["{1, 1}"]
        if mask:
            range_statements, outputs = emit_range_statements(mask, ("h", "i", "j"))
            body = codegen.emit_statements(mask, self._emit_load)[0] + range_statements
        return _FUNCTION.format(
            result="ValueRange",
            name="bound_mask_mod",
            extra_parameters=_RANGE_PARAMETERS,
            body=body,
            value=outputs[0],
        )

    def generate_source(self, derivative: Derivative | None = None) -> GeneratedCode:
        """Generate the mod functions. `derivative`, if given, supplies the relative-position terms."""
        mods, hoisted = self.mods, self.mods.hoist_score_terms(derivative)
        terms = hoisted.relative_terms
        fields = "".join(
            f" {codegen.get_register_type(terms.instructions[output].dtype)} term{n};"
            for n, output in enumerate(terms.outputs)
        )
        functions = mods.mask, mods.dropout, *(mods.segments or (None, None))
        mask, dropout, query_id, key_id = (function.program if function else None for function in functions)
        emit = self._emit_function
        source = "".join(
            [
                f"struct RelativePositionTerms {{{fields} }};\n",
                emit("RelativePositionTerms", "evaluate_relative_terms", terms, ""),
                emit("float", "load_dense_bias", hoisted.bias, "0.f"),
                # The backward pass uses `linearize_score_mod` instead.
                ""
                if derivative
                else emit("float", "evaluate_score_mod", hoisted.rest, "s", _SCORE_PARAMETERS),
                emit("bool", "evaluate_mask_mod", mask, "true"),
                self._emit_mask_bounds(mask),
                emit("bool", "evaluate_dropout_mask", dropout, "true"),
                emit("uint32_t", "load_query_segment_id", query_id, "0"),
                emit("uint32_t", "load_key_segment_id", key_id, "0"),
            ]
        )
        return GeneratedCode(source, self._fields)

    def get_gradient_shape(self, array_index: int) -> tuple[int, ...]:
        """Return the accumulator's shape. Axis 0 replicates a small array, to reduce contention."""
        shape = self.vmap_shape + self._get_unbatched_shape(array_index)
        return _GRADIENT_COPY_COUNT if math.prod(shape) <= _MAX_COPIED_ELEMENTS else 1, *shape

    def generate_derivative_source(
        self, derivative: Derivative | None, tiled_array: int | None
    ) -> GeneratedCode:
        """Generate the backward functions, which use the parameters `gradient<n>` and `max_terms<n>`."""
        sites = derivative.sites if derivative else ()
        shapes = [self.get_gradient_shape(site.array) for site in sites]
        offset_type = _select_index_type(max(map(math.prod, shapes), default=0))
        body, outputs = "", ["s", "1"]
        if derivative:
            body, outputs = codegen.emit_statements(
                self.mods.hoist_score_terms(derivative).rest, self._emit_load
            )
        site_derivatives, offsets, buffers = [], [], ""
        for index, (site, (copy_count, *_)) in enumerate(zip(sites, shapes, strict=True)):
            copy_and_vmap_index = f"uint32_t(b + j / 128) % {copy_count} * params.vmap_size + vmap_index"
            site_derivatives.append(outputs[site.derivative_index])
            indices = [outputs[i] for i in site.index]
            offsets.append(self._emit_offset(offset_type, site.array, copy_and_vmap_index, indices))
            pointers = f"params.gradient{site.array}, params.max_terms{site.array}"
            buffers += f"  if (site == {index}) return {{{pointers}}};\n"
        function = _FUNCTION.format(
            result="LinearizedScore<kSiteCount, GradientOffset>",
            name="linearize_score_mod",
            extra_parameters=_SCORE_PARAMETERS,
            body=body,
            value=f"{{{outputs[0]}, {outputs[1]}, "
            f"{{{', '.join(site_derivatives)}}}, {{{', '.join(offsets)}}}}}",
        )
        source = _DERIVATIVE.format(
            offset_type=offset_type,
            site_count=len(sites),
            tiled_site=next((n for n, site in enumerate(sites) if site.array == tiled_array), -1),
            function=function,
            buffers=buffers,
        )
        forward = self.generate_source(derivative)
        arrays = derivative.arrays if derivative else []
        fields = "".join(f"float* gradient{index};\nconst float* max_terms{index};\n" for index in arrays)
        return GeneratedCode(forward.functions + source, forward.fields + fields)

    def make_bias_parameters(self) -> dict[str, Parameter]:
        """Return the parameters with which `sm90_bias.cuh` loads the dense bias."""
        array_index = self.mods.hoist_score_terms().bias_array
        assert array_index is not None
        bias = self.arrays[array_index]
        return {
            "bias": make_matrix_tensor_map(bias, box_rows=64),
            "bias_head_count": bias.shape[-3],
            **make_batch_strides(self.problem.batch_shape, bias=bias),
        }

    def does_mask_vary_by_head(self) -> bool:
        assert self.mods.mask
        instructions = self.mods.mask.program.instructions
        head_inputs = {i for i, x in enumerate(instructions) if (x.op, x.detail) == ("input", "h")}

        def depends_on_head(x: Instruction) -> bool:
            arguments = list(x.arguments)
            if x.op == "read" and isinstance(x.detail, int):  # An index into an axis of size 1 has no effect.
                axes = zip(arguments, self._get_unbatched_shape(x.detail), strict=True)
                arguments = [argument for argument, size in axes if size > 1]
            return not head_inputs.isdisjoint(arguments)

        return any(map(depends_on_head, instructions))
