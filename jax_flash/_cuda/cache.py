"""The disk cache of compiled kernels, and the read-only store that is searched before it."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import platformdirs

PREFIX = "jax_flash_"  # Every entry's name starts with this, and no other file is ever deleted.
_CHECKSUM_BYTES = 32


def get_cache_directory() -> Path:
    return Path(os.environ.get("JAX_FLASH_CACHE_DIR") or platformdirs.user_cache_dir("jax_flash"))


def get_store_directory() -> Path | None:
    return Path(name) if (name := os.environ.get("JAX_FLASH_STORE_DIR")) else None


def get_max_bytes() -> int:
    value = os.environ.get("JAX_FLASH_CACHE_MIB") or "1024"
    if not value.isdecimal():
        raise ValueError(f"JAX_FLASH_CACHE_MIB must be a non-negative integer, but is {value!r}.")
    return int(value) * 2**20


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read_entry(directory: Path, key: str) -> bytes | None:
    """Return the payload, or None if the entry is missing or fails its checksum."""
    with contextlib.suppress(OSError):
        entry = (directory / key).read_bytes()
        checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _compute_checksum(key, payload):
            return payload
    return None


def write_entry(directory: Path, key: str, payload: bytes) -> None:
    """Write by an atomic rename. Processes need no lock, since at worst several build the same entry."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        temporary_path = Path(temporary_directory, key)
        temporary_path.write_bytes(_compute_checksum(key, payload) + payload)
        temporary_path.replace(directory / key)


def list_entries(directory: Path) -> dict[Path, int]:
    """Return the size of each entry, from the most recently used to the least."""
    stats = {}
    for path in directory.glob(f"{PREFIX}*-{'[0-9a-f]' * 32}"):
        with contextlib.suppress(FileNotFoundError):  # Another process may have removed it.
            stats[path] = path.stat()
    return {path: stats[path].st_size for path in sorted(stats, key=lambda path: -stats[path].st_mtime_ns)}


def evict_entries(directory: Path, limit: int) -> None:
    """Delete the least recently used entries, until at most `limit` bytes remain."""
    for path, size in list_entries(directory).items():
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)


def get_or_build_entry(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the entry for `key`, building and caching it on a miss. An unwritable cache only warns."""
    if (directory := get_store_directory()) and (payload := read_entry(directory, key)) is not None:
        return payload
    payload = read_entry(get_cache_directory(), key)
    if payload is not None:
        with contextlib.suppress(OSError):
            os.utime(get_cache_directory() / key)
        return payload
    payload = build()
    try:
        write_entry(get_cache_directory(), key, payload)
        evict_entries(get_cache_directory(), get_max_bytes())
    except OSError as error:
        warnings.warn(
            f"jax_flash cannot write its kernel cache in {get_cache_directory()} ({error.strerror}), "
            "so every process "
            "will compile its kernels again. Set JAX_FLASH_CACHE_DIR to a writable directory.",
            stacklevel=1,
        )
    return payload
