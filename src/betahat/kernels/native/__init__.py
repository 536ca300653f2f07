"""Compile kernels to object code, cache it on disk, and call it. Only compilation imports Numba."""
