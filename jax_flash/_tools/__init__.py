"""Tools that inspect calls, build kernels ahead of time and check an installation."""
