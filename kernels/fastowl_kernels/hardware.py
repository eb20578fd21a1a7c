"""Queries for native dtype support, and for the fastest matmul library."""

from functools import cache
from importlib.util import find_spec

import torch

from fastowl_kernels.torch_private import find_mkl_thread_setter


@cache
def has_onednn(dtype: torch.dtype) -> bool:
    """Return whether oneDNN has a native matmul for `dtype` on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    if dtype == torch.int8:
        return bool(torch.cpu.get_capabilities().get("avx2"))
    return dtype == torch.float32 and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@cache
def has_vnni() -> bool:
    """Return whether this CPU accumulates int8 products in 32 bits, without a 16-bit step."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_vnni") or capabilities.get("avx_vnni"))


def is_avx2_cpu() -> bool:
    """Return whether the widest vectors of this CPU are those of AVX2."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def is_mkl_fastest() -> bool:
    """Return whether float32 linear layers should use MKL, in threads of `limit_mkl_threads`.

    oneDNN's AVX2 matmul has 82% of MKL's throughput, and under 60% with a fused activation.
    """
    return is_avx2_cpu() and find_mkl_thread_setter() is not None


def limit_mkl_threads(thread_count: int) -> None:
    """Limit MKL in the calling thread only. It ignores OpenMP's limit once PyTorch has set one."""
    if set_thread_count := find_mkl_thread_setter():
        set_thread_count(thread_count)


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, else float32, which beats emulation."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        has_bfloat16 = device.type == "cpu" and has_onednn(torch.bfloat16)
    return torch.bfloat16 if has_bfloat16 else torch.float32


@cache
def has_triton(device: torch.device) -> bool:
    """Return whether the Triton kernels can run on `device`: an NVIDIA GPU from Ampere on."""
    if device.type != "cuda" or torch.version.hip or find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)
