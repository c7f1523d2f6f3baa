"""Launches first-party kernels. Like dispatch it computes nothing, so it is in no fingerprint."""
