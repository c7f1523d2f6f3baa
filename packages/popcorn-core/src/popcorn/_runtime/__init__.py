"""Launches first-party kernels. Of its classes, a fingerprint holds only what they list as `fingerprinted`."""
