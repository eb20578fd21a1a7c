"""Forward-only layers for frozen transformers, and their input."""

from fastowl_kernels.inference.images import ResizeWindow, resize_images
from fastowl_kernels.inference.int8 import Int8Linear, compute_row_max
from fastowl_kernels.inference.layers import (
    FrozenLinear,
    add_layer_norm,
    disable_weight_packing,
    self_attention,
    uses_triton,
)
from fastowl_kernels.torch_private import Epilogue

__all__ = [
    "Epilogue",
    "FrozenLinear",
    "Int8Linear",
    "ResizeWindow",
    "add_layer_norm",
    "compute_row_max",
    "disable_weight_packing",
    "resize_images",
    "self_attention",
    "uses_triton",
]
