"""A simulated accelerator that computes on the CPU, with the restrictions of both CUDA and MPS.

Importing this module registers the device for the whole process.
"""

import weakref
from contextlib import contextmanager

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE_TYPE = "standin"
LIVE_TENSORS = weakref.WeakValueDictionary()
"""The live tensors on the device."""
aten = torch.ops.aten
_COPIES = {aten.copy_, aten._to_copy}
_TAKE_HOST_INDICES = {aten.index, aten.index_put_, aten._index_put_impl_}


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, _Backend())


class DeviceTensor(torch.Tensor):
    """A tensor on the simulated device. ``host_tensor`` holds its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host_tensor):
        if host_tensor.dtype == torch.float64:
            raise TypeError("The simulated device has no float64.")
        layout = {"strides": host_tensor.stride(), "storage_offset": host_tensor.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, host_tensor.shape, dtype=host_tensor.dtype, device=f"{DEVICE_TYPE}:0", **layout
        )
        self.host_tensor = host_tensor
        LIVE_TENSORS[id(self)] = self
        return self

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host_tensor = other.host_tensor

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, _, args=(), kwargs=None):
        raise RuntimeError(f"{operation} ran outside of SimulatedDevice.")


class SimulatedDevice(TorchDispatchMode):
    """Dispatches and validates the operations that involve the simulated device."""

    def __init__(self):
        super().__init__()
        self.operations = 0
        self.uploads = []
        self.downloads = []
        """The element count of each copy. Every copy blocks the host."""
        self.backward_errors = []
        """Errors in a backward pass, where an exception would abort the process."""

    @contextmanager
    def attached(self):
        torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(device=) is dispatched
        with self, torch.autograd.set_multithreading_enabled(False):
            yield self
        assert not self.backward_errors

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        device_tensors = [x for x in tensors if isinstance(x, DeviceTensor)]
        destination = kwargs.get("device")
        if not device_tensors and (destination is None or destination.type != DEVICE_TYPE):
            return operation(*args, **kwargs)
        self.operations += 1
        self._check_operation(operation.overloadpacket, args, kwargs, tensors)

        inputs = {id(x.host_tensor if isinstance(x, DeviceTensor) else x): x for x in tensors}
        args, kwargs = tree_map_only(DeviceTensor, lambda x: x.host_tensor, (args, kwargs))
        if destination is None:
            outputs = operation(*args, **kwargs)
        else:
            outputs = operation(*args, **{**kwargs, "device": torch.device("cpu")})
            if destination.type == "cpu":
                return outputs
        # An in-place operation returns its own input.
        return tree_map_only(
            torch.Tensor, lambda x: inputs[id(x)] if id(x) in inputs else DeviceTensor(x), outputs
        )

    def _check_operation(self, operator, args, kwargs, tensors):
        host_tensors = [x for x in tensors if x.ndim and not isinstance(x, DeviceTensor)]
        if operator in _COPIES:
            source = args[1] if operator is aten.copy_ else args[0]
            destination = (
                args[0].device if operator is aten.copy_ else kwargs.get("device", source.device)
            )
            if destination.type != source.device.type:
                (self.uploads if destination.type == DEVICE_TYPE else self.downloads).append(
                    source.numel()
                )
                if kwargs.get("non_blocking") or True in args[2:]:
                    raise RuntimeError("A non-blocking copy may read freed memory.")
        elif operator is aten._local_scalar_dense:
            self.downloads.append(1)
        elif host_tensors and operator in _TAKE_HOST_INDICES and isinstance(args[0], DeviceTensor):
            self.uploads += [x.numel() for x in host_tensors]
        elif host_tensors and operator is not aten._has_compatible_shallow_copy_type:
            raise RuntimeError(f"{operator} got tensors on two devices.")
        elif operator is aten.native_batch_norm_backward and not args[1].is_contiguous():
            self.backward_errors.append("Batch norm has wrong gradients for channels-last input.")
