"""The CUDA C++ of the `popcorn_cuda` backend, and what its launches share."""
