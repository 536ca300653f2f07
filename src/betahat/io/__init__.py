"""Data sources (frames, files, queries and Dask) as partitions of typed columns, and atomic file output."""
