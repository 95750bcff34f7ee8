"""Ring attention: context parallelism over a mesh axis, with XLA's collectives."""
