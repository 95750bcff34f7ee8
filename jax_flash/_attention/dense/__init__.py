"""The launchers of the dense and varlen attention kernels."""
