"""The Kernel Explorer: one self-contained page of the ops and their records."""
