"""Field scenarios: few labels, near-duplicates, small batches, long tails, drift, label noise."""
