"""Recurrent layers: projections, a short convolution, a recurrence over the tokens, and an output gate."""
