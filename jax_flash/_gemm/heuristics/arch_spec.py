"""What the GEMM heuristics and launchers need to know about one kernel backend."""

import abc
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jax_flash._cuda.device import Device
from jax_flash._gemm.problem import GemmConfig, GemmProblem

EPILOGUE_CYCLES = 1100  # for a tile whose epilogue no mainloop overlaps


@dataclass(frozen=True)
class GemmArchSpec(abc.ABC):
    device: Device

    fp8_header: ClassVar[str]
    can_gather_rhs: ClassVar[bool]  # Otherwise, a transposed weight gradient needs a transposing epilogue.

    @abc.abstractmethod
    def list_configs(self, problem: GemmProblem) -> list[GemmConfig]:
        """List the configs that fit in registers and shared memory, in order of preference."""

    @abc.abstractmethod
    def get_m_alignment(self, problem: GemmProblem) -> int:
        """Return the multiple to which a tile's rows are rounded up."""

    @abc.abstractmethod
    def estimate_k_block_cycles(self, problem: GemmProblem, row_counts: np.ndarray) -> np.ndarray:
        """Estimate the tensor-core and shared-memory time of one k-block, for tiles of `row_counts` rows."""

    @abc.abstractmethod
    def estimate_epilogue_cycles(self, config: GemmConfig) -> int:
        """Estimate the part of a tile's epilogue that no mainloop overlaps."""

    @abc.abstractmethod
    def is_compute_bound(self, config: GemmConfig) -> bool:
        """Return whether `config` is for tall groups. Short ones only stream their weights from memory."""
