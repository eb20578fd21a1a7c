"""Outputs for reviewing predictions: an HTML page, and sorted directories."""
