"""Evaluation protocols and field scenarios: data splits, seeded runs and scores."""
