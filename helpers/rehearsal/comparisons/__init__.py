"""Holding a run against another that must agree with it: on one device, or the one that saved."""
