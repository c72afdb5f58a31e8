"""Tensors on a GPU, taken and given through DLPack."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from anybatch import _core
from anybatch._arrays import to_array, to_tensor
from anybatch._messages import Error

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


class GpuRun:
    """Takes one run's inputs wherever they lie, and gives its outputs on the GPU if any of them lay there."""

    def __init__(self, gpu: _core.Gpu, stream: int | None) -> None:
        self._gpu, self.stream = gpu, _handle(stream)
        self.on_gpu = False

    def take(self, value: Any, dtype: str | None) -> _core.Tensor:
        if not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] not in (_CUDA, _CUDA_MANAGED):
            return to_tensor(value, dtype)
        self.on_gpu = True
        tensor = self._view(value) or self._view(value.contiguous() if hasattr(value, "contiguous") else value.copy())
        if tensor is None:
            raise Error("got a tensor on a GPU that is not dense and row-major", "make a contiguous copy first")
        if dtype is None or dtype == tensor.dtype:
            return tensor
        return self._gpu.to_host(tensor, self.stream).converted(dtype)  # The host checks that the values survive.

    def _view(self, value: Any) -> _core.Tensor | None:
        try:
            return _core.tensor_from_dlpack(value.__dlpack__(stream=self.stream or _DEFAULT_STREAM))
        except (BufferError, RuntimeError) as error:
            raise Error(f"got a tensor that DLPack cannot share: {error}") from error

    def give(self, tensor: _core.Tensor) -> NDArray[Any] | DeviceArray:
        return DeviceArray(tensor, self._gpu, self.stream) if self.on_gpu else to_array(tensor)
