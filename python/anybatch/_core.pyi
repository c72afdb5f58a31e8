import enum
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Bytes: TypeAlias = NDArray[np.uint8]
_Path: TypeAlias = str | PathLike[str]
_Given: TypeAlias = Mapping[str, Tensor | list[Tensor] | list[Image]]

version: str

class Tensor:
    def __init__(self, dtype: str, shape: Sequence[int], data: _Bytes, /) -> None: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    def bytes(self) -> _Bytes: ...
    def converted(self, dtype: str, /) -> Tensor: ...

class PixelFormat(enum.Enum):
    grey = 0
    rgb = 1
    bgr = 2

class Image:
    def __init__(self, pixels: _Bytes, format: PixelFormat, /) -> None: ...
    @property
    def format(self) -> PixelFormat: ...
    def pixels(self) -> _Bytes: ...

def read_images(files: Sequence[_Path], /) -> list[Image]: ...

class Options:
    def set(self, name: str, text: str, /) -> None: ...
    def calibrate_from(self, next_batch: Callable[[], _Given | None], /) -> None: ...

class TensorInfo:
    name: str
    dtype: str
    shape: list[int]
    dim_names: list[str]
    batch_axis: str
    ragged: bool

class Engine:
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    @staticmethod
    def build(model: _Bytes | _Path, options: Options, /) -> Engine: ...
    @staticmethod
    def load(file: _Bytes | _Path, options: Options, /) -> Engine: ...
    def save(self, file: _Path, /) -> None: ...
    def serialize(self) -> bytes: ...
    def run(self, given: _Given, to_gpu: bool, stream: int | None, /) -> list[tuple[str, Tensor]]: ...
    def report(self) -> str: ...

class Gpu:
    @property
    def ordinal(self) -> int: ...
    def capsule_of(self, tensor: Tensor, writer: int, user: int, /) -> object: ...
    def to_host(self, tensor: Tensor, stream: int, /) -> Tensor: ...

def gpu_of(engine: Engine, /) -> Gpu | None: ...
def tensor_from_dlpack(capsule: object, /) -> Tensor | None: ...

class Detection:
    box: tuple[float, float, float, float]
    score: float
    class_index: int
    anchor: int

def detect(
    engine: Engine, images: list[Image], head: str, score: float, iou: float, most: int, classes: int, /
) -> list[list[Detection]]: ...
