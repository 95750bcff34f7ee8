"""Score and mask mods: their composition, and their translation to CUDA."""
