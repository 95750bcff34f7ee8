"""Reports or records which kernel sources last passed the tests on a GPU."""

import argparse
import json
from pathlib import Path

from jax.extend.backend import get_backend

from jax_flash._cuda.device import get_target_device, is_nvidia
from jax_flash._cuda.kernel import hash_sources

RECORD = Path(__file__).parents[1] / "tests" / "gpu_passes.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--record", action="store_true", help="the tests have just passed on this machine's GPU"
    )
    passes = json.loads(RECORD.read_text())
    if parser.parse_args().record:
        if not is_nvidia(backend := get_backend()):
            raise SystemExit("--record needs an NVIDIA GPU.")
        gpu = backend.local_devices()[0].device_kind
        passes[f"sm_{get_target_device(backend).capability}"] = {"gpu": gpu, "sources_digest": hash_sources()}
        RECORD.write_text(json.dumps(passes, indent=2, sort_keys=True) + "\n")
    for arch, entry in passes.items():
        relation = "are" if entry["sources_digest"] == hash_sources() else "DIFFER from"
        print(f"{arch}: the kernel sources {relation} those that last passed on a GPU ({entry['gpu']}).")


if __name__ == "__main__":
    main()
