"""A folder that tests and times the GPU kernels on a machine that has only Python, NumPy and a driver."""
