"""Loops over rows behind one backend protocol, and the array, thread and double-double primitives that they use."""
