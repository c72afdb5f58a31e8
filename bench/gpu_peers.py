"""The fastest ways that PyTorch has to run a model, and their timing."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Forward = Callable[[torch.Tensor], torch.Tensor]
SECONDS = 0.25


def milliseconds(work: Callable[[], object]) -> float:
    """The median time of a CUDA graph of `work`, replayed for SECONDS."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    stream.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return median_milliseconds(graph.replay)


def median_milliseconds(queue: Callable[[], object]) -> float:
    """Of what `queue` puts on the current stream, again and again for SECONDS."""

    def median_of(replays: int) -> float:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for mark in marks:
            queue()
            mark.record()
        torch.cuda.synchronize()
        return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))

    return median_of(max(5, int(1e3 * SECONDS / median_of(3))))


def dtype_for(mode: str) -> torch.dtype:
    """Puts PyTorch in the mode fp16, tf32 or fp32."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = mode == "tf32"
    return torch.half if mode == "fp16" else torch.float


def cudnn_calls(
    model: nn.Module, dtype: torch.dtype, layout: torch.memory_format, ready: Callable[[], None]
) -> Forward:
    """A ResNet as cuDNN's fused calls: convolution, bias, residual and ReLU in one kernel."""

    def folded(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> nn.Conv2d:
        return nn.utils.fuse_conv_bn_eval(conv, norm).to("cuda", dtype, memory_format=layout)

    def geometry(conv: nn.Conv2d) -> tuple[object, ...]:
        return conv.stride, conv.padding, conv.dilation, conv.groups

    def with_relu(conv: nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
        return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *geometry(conv))

    stem, head, blocks = folded(model.conv1, model.bn1), model.fc.to("cuda", dtype), []
    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        last = folded(block.conv3, block.bn3)
        shortcut = folded(*block.downsample) if block.downsample else None
        if shortcut:  # Its bias joins the last convolution's, which spares a kernel.
            last.bias += shortcut.bias
            shortcut.bias = None
        blocks.append((folded(block.conv1, block.bn1), folded(block.conv2, block.bn2), last, shortcut))

    def forward(x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(with_relu(stem, x), 3, 2, 1)
        for first, middle, last, shortcut in blocks:
            branch, residual = with_relu(middle, with_relu(first, x)), shortcut(x) if shortcut else x
            x = torch.cudnn_convolution_add_relu(branch, last.weight, residual, 1.0, last.bias, *geometry(last))
        return head(x.mean((2, 3)))

    ready()
    return forward


def compiled(model: nn.Module, dtype: torch.dtype, layout: torch.memory_format, ready: Callable[[], None]) -> Forward:
    """torch.compile with freezing. It is `ready` between compiling and its first run, in which it tunes."""
    from torch._inductor import compile_fx, config

    def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        code = compile_fx.compile_fx(graph, inputs)
        ready()
        return code

    config.freezing, config.compile_threads = True, 1
    return torch.compile(model.to("cuda", dtype, memory_format=layout), dynamic=False, backend=inductor)


PEERS = {"cuDNN": cudnn_calls, "torch.compile": compiled}


def peak_rates() -> tuple[dict[str, float], float]:
    """The multiply-adds that the GPU does in a millisecond in each precision, and the bytes that it moves."""
    size, rates = 8192, {}
    for mode in ("fp16", "tf32", "fp32"):
        matrix = torch.randn(size, size, device="cuda", dtype=dtype_for(mode)).relu()
        rates[mode] = size**3 / milliseconds(lambda matrix=matrix: matrix @ matrix.T)
    block = torch.zeros(2**30, device="cuda", dtype=torch.uint8)
    return rates | {"int8": 2 * rates["fp16"], "fp8": 2 * rates["fp16"]}, 2 * len(block) / milliseconds(block.clone)
