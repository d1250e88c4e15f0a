"""Whose code a frame is, replacing the functions that it calls, and standing in for launchers."""
