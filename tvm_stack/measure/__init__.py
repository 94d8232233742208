"""The one harness for kernels: making inputs, comparing, timing and isolating. It needs no compiler."""
