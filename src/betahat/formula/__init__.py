"""The formula parser. It reads no data, and never evaluates text as Python."""
