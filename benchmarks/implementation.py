"""An implementation of a workload, and the registry of all of them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Inputs = dict[str, Any]

REGISTRY: dict[type, dict[str, Callable[[Any], "Implementation"]]] = defaultdict(dict)


class UnsupportedWorkloadError(Exception):
    pass


@dataclass(frozen=True)
class Implementation:
    run: Callable  # Maps inputs to the output. It is timed.
    prepare: Callable = dict  # Converts inputs to the library's preferred layout. It is not timed.
    is_exact: bool = True  # If False, it solves an easier problem, and its result is not checked.
    eager: bool = False  # It is called outside `jit`.
    environment: Mapping[str, str] = field(default_factory=dict)  # variables that are set during compilation


def register_implementation(workload_type: type, name: str) -> Callable:
    """Return a decorator that registers `make(workload) -> Implementation` for `workload_type`."""
    return lambda make: REGISTRY[workload_type].setdefault(name, make)


def require(condition: object) -> None:
    if not condition:
        raise UnsupportedWorkloadError
