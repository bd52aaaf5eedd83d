"""What the Numba kernels share: SIMD intrinsics, threads, the radix sort and the compile cache."""
