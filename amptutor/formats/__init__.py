"""Number formats: the dtypes, their ranges, and rounding to them."""
