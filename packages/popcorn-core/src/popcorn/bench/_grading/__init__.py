"""Whether an implementation is right: the float64 answers, the rule and the hazards."""
