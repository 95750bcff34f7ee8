site_name: jax_flash
site_dir: build/docs
strict: true
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_toc_entry: false
            separate_signature: true
            merge_init_into_class: true
            docstring_options: { warnings: false }  # One entry may describe several related parameters.
nav:
  - index.md
  - installation.md
  - migration.md
  - Guide: [attention.md, mods.md, kv-cache.md, serving.md, moe.md, sharding.md, tools.md]
  - Reference: [api.md, gpus.md, accuracy.md, troubleshooting.md]
  - Benchmarks: [benchmarks/index.md, benchmarks/h100.md, benchmarks/h200.md]
  - Kernels: [kernels/forward.md, kernels/backward.md, kernels/split-kv.md, kernels/gemm.md]
  - Development:
      - development/contributing.md
      - development/architecture.md
      - development/testing.md
      - development/simulator.md
      - development/blackwell.md
