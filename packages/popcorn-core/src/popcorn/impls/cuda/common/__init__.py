"""What the launches of the CUDA kernels share."""
