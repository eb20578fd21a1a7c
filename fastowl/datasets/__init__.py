"""Readers of benchmark datasets, each in the layout that its authors distribute."""
