"""Show the kernel cache and the store, or clear the cache."""

import argparse
from collections import Counter

from jax_flash._cuda import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete the cached kernels, but not the store")


def run(arguments: argparse.Namespace) -> None:
    if arguments.clear:
        cache.evict_entries(cache.get_cache_directory(), 0)
    for title, directory in (
        (f"Cache of at most {cache.get_max_bytes() // 2**20} MiB", cache.get_cache_directory()),
        ("Store", cache.get_store_directory()),
    ):
        if directory:
            entries = cache.list_entries(directory)
            print(f"{title}: {len(entries)} kernels, {sum(entries.values()) / 2**20:.1f} MiB, in {directory}")
            for name, count in sorted(Counter(path.name.rpartition("-")[0] for path in entries).items()):
                print(f"{count:6} {name}")
