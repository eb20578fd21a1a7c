"""Pretrained vision and text encoders: loading, conversion and batched inference."""
