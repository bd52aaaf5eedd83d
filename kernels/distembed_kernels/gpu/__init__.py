"""What the Triton kernels share: launching, tiling, device functions and the sort by row."""
