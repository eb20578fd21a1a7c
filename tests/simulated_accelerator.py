"""A device that computes on the CPU, but has an accelerator's rules for mixing and reading tensors.

Importing this module registers the device for the whole process, so tests use it in a subprocess.
"""

import sys
from collections import Counter

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten


class BackendModule(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


_setup_privateuseone_for_python_backend("simulated", BackendModule())
DEVICE = torch.device("simulated", 0)
# How often each source line of fastowl made the host wait for the device.
synchronization_counts = Counter()

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SYNCHRONIZING = {
    *(aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero),
    *(aten.masked_select, aten.bincount, aten._unique2, aten.unique_dim, aten.unique_consecutive),
}


def count_synchronization():
    frame = sys._getframe()
    while frame and not frame.f_globals["__name__"].startswith("fastowl"):
        frame = frame.f_back
    if frame:
        synchronization_counts[f"{frame.f_globals['__name__']}:{frame.f_lineno}"] += 1


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.host_values = values
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.host_values})"

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs, packet = dict(kwargs or {}), operator.overloadpacket
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if packet in _INDEXING:
            indices = [index for index in args[1] if index is not None]
            if not isinstance(args[0], cls):
                raise RuntimeError(f"{operator} indexes a CPU tensor with a device tensor")
            if any(index.dtype == torch.bool for index in indices):
                count_synchronization()
            tensors = [x for x in tensors if not any(x is index for index in indices)]
        if packet is not aten.copy_ and any(x.ndim and not isinstance(x, cls) for x in tensors):
            raise RuntimeError(f"{operator} mixes CPU and device tensors")
        is_to_host = kwargs.get("device") == torch.device("cpu")
        if packet in _SYNCHRONIZING or (is_to_host and packet is aten._to_copy):
            count_synchronization()
        host_args, host_kwargs = tree_map(
            lambda x: x.host_values if isinstance(x, cls) else x, (args, kwargs)
        )
        if "device" in kwargs:
            host_kwargs["device"] = "cpu"
        result = operator(*host_args, **host_kwargs)
        if is_to_host:
            return result
        result = tree_map(lambda x: cls(x) if isinstance(x, torch.Tensor) else x, result)
        return return_and_correct_aliasing(operator, args, kwargs, result)


def register_factory(name, operator):
    def create_tensor(*args, **kwargs):
        return DeviceTensor(operator(*args, **kwargs | {"device": "cpu"}))

    _library.impl(name, create_tensor, "PrivateUse1")


def copy_from(source, destination, non_blocking=False):
    getattr(destination, "host_values", destination).copy_(getattr(source, "host_values", source))
    return destination


_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", copy_from, "PrivateUse1")
for _name in (
    *("empty.memory_format", "empty_strided.default", "eye.default", "eye.m", "linspace.default"),
    *("arange.default", "arange.start", "arange.start_step", "logspace.default"),
):
    _packet, _overload = _name.split(".")
    register_factory(_name.removesuffix(".default"), getattr(getattr(aten, _packet), _overload))
