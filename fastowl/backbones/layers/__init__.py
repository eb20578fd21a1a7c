"""Transformer blocks: trainable, frozen with folded weights, and quantized to int8."""
