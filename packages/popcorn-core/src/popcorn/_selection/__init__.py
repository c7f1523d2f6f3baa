"""The choice of an implementation, as a pure function of the call, the records and the policy."""
