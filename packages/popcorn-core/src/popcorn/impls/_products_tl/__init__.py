"""Matrix products in Triton, for dense MLPs and for experts. A dense product is a grouped one with a single group."""
