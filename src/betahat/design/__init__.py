"""A formula and a source, to the sample, the frozen encodings and blocks of columns."""
