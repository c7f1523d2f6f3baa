"""What `torch.compile` and `torch.export` see in place of an op's eager call."""
