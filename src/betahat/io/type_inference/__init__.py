"""Type inference for text columns: numbers, booleans, dates, labels and missing values."""
