"""Tools that build the extension and check the kernels. None needs a GPU."""
