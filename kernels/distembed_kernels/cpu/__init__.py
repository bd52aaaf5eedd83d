"""What the Numba kernels share: SIMD intrinsics, launching, the radix sort and the compile cache."""
