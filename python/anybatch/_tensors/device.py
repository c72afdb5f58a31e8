"""Tensors on a GPU, taken and given through DLPack."""

import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from anybatch import _core
from anybatch._messages import Error
from anybatch._tensors.arrays import to_array, to_tensor

# DLPack's numbers.
_CUDA, _CUDA_MANAGED = 2, 13
_DEFAULT_STREAM, _NO_ORDERING = 1, -1


class DeviceArray:
    """An output on the GPU. `from_dlpack` of PyTorch, CuPy or JAX takes it without a copy; `np.asarray` copies it."""

    __module__ = "anybatch"

    def __init__(self, tensor: _core.Tensor, gpu: _core.Gpu, stream: int) -> None:
        self._tensor, self._gpu, self._stream = tensor, gpu, stream

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._tensor.dtype)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype} {list(self.shape)} on cuda:{self._gpu.ordinal})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an array on a GPU cannot reach the host without a copy")
        return np.asarray(to_array(self._gpu.to_host(self._tensor, self._stream)), dtype)

    def _is_ready_for(self, gpu: _core.Gpu, stream: int, dtype: str | None) -> bool:
        return self._gpu is gpu and self._stream == stream and dtype in (None, self._tensor.dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._gpu.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is only shared where it lies; np.asarray copies it to the host")
        user = self._stream if stream == _NO_ORDERING else _handle(stream)
        return self._gpu.capsule_of(self._tensor, self._stream, user)


def _handle(stream: int | None) -> int:
    """CUDA has two handles for the default stream."""
    return 0 if stream in (None, _DEFAULT_STREAM) else stream or 0


def _on_its_gpu(value: Any, ordinal: int) -> AbstractContextManager[Any]:
    """PyTorch shares a tensor only while its GPU is the current one, and CuPy orders only that GPU's stream."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(value, torch.Tensor) and torch.cuda.current_device() != ordinal:
        return cast(AbstractContextManager[Any], torch.cuda.device(ordinal))
    return value.device if cupy is not None and isinstance(value, cupy.ndarray) else nullcontext()


def _capsule_of_torch(value: Any, ordinal: int, stream: int) -> object | None:
    """Takes a plain tensor of PyTorch that needs no ordering, in a fraction of the time of its `__dlpack__`."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or not value.is_cuda or value.get_device() != ordinal:
        return None
    if (
        value.requires_grad
        or value.layout is not torch.strided
        or torch._C._cuda_getCurrentRawStream(ordinal) != stream
    ):
        return None
    return cast(object, torch.to_dlpack(value))


class _Readers:
    """Keeps the inputs of queued runs alive. Their library would give their memory to others as soon as they died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_stream: dict[tuple[int, int], deque[tuple[Callable[[], bool], list[_core.Tensor]]]] = {}

    def add(self, gpu: _core.Gpu, stream: int, inputs: list[_core.Tensor]) -> None:
        with self._lock:
            self._by_stream.setdefault((gpu.ordinal, stream), deque()).append((gpu.fence(stream), inputs))

    def release_finished(self) -> None:
        if not self._by_stream:
            return
        with self._lock:
            for key, runs in list(self._by_stream.items()):
                while runs and runs[0][0]():
                    runs.popleft()
                if not runs:
                    del self._by_stream[key]


_readers = _Readers()  # Not an engine's, since a queued run may outlive its engine.


class GpuRun:
    """Takes one run's inputs wherever they lie, and gives its outputs on the GPU if any of them lay there."""

    def __init__(self, gpu: _core.Gpu, stream: int | None) -> None:
        self._gpu, self.stream = gpu, _handle(stream)
        self._taken: list[_core.Tensor] = []
        _readers.release_finished()

    @property
    def on_gpu(self) -> bool:
        return bool(self._taken)

    def take(self, value: Any, dtype: str | None) -> _core.Tensor:
        if isinstance(value, DeviceArray) and value._is_ready_for(self._gpu, self.stream, dtype):
            self._taken.append(value._tensor)  # A decoder hands dozens back in each step, and DLPack is slow.
            return value._tensor
        capsule = _capsule_of_torch(value, self._gpu.ordinal, self.stream) or self._capsule_of(value)
        if capsule is None:
            return to_tensor(value, dtype)
        tensor = self._gpu.tensor_from(capsule, self.stream)
        self._taken.append(tensor)
        if dtype is None or dtype == tensor.dtype:
            return tensor
        return self._gpu.to_host(tensor, self.stream).converted(dtype)  # The host checks that the values survive.

    def _capsule_of(self, value: Any) -> object | None:
        """None unless the value is on a GPU."""
        kind, ordinal = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (None, None)
        if kind not in (_CUDA, _CUDA_MANAGED):
            return None
        if ordinal != self._gpu.ordinal:
            raise Error(
                f"it is on cuda:{ordinal}, but the engine runs on cuda:{self._gpu.ordinal}",
                f"move it, or set device to cuda:{ordinal}",
            )
        try:
            with _on_its_gpu(value, self._gpu.ordinal):
                return cast(object, value.__dlpack__(stream=self.stream or _DEFAULT_STREAM))
        except (BufferError, RuntimeError) as error:
            raise Error(f"got a tensor that DLPack cannot share: {error}") from error

    def keep_inputs_until_read(self) -> None:
        if self._taken:
            _readers.add(self._gpu, self.stream, self._taken)

    def give(self, tensor: _core.Tensor) -> NDArray[Any] | DeviceArray:
        return DeviceArray(tensor, self._gpu, self.stream) if self.on_gpu else to_array(tensor)
