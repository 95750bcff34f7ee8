"""The mixture-of-experts (MoE) layer, and expert parallelism."""
