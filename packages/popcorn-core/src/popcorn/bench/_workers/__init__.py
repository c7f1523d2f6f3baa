"""Measuring in other processes, on one GPU, several or a cluster."""
