"""Shows how cost on the CPU grows when a job becomes ten times as large.

python bench/scaling.py
"""

import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
from onnx import helper

import anybatch

SHAPE = [1, 8, 6, 6]
Nodes = Iterator[onnx.NodeProto]


def elementwise(count: int) -> Nodes:
    for i in range(count):
        yield helper.make_node(["Sin", "Neg", "Tanh"][i % 3], [f"t{i}"], [f"t{i + 1}"])


def residual(count: int) -> Nodes:
    for i in range(0, count, 4):
        yield helper.make_node("Conv", [f"t{i}", "w"], [f"c{i}"], pads=[1, 1, 1, 1])
        yield helper.make_node("Mul", [f"c{i}", "tenth"], [f"m{i}"])
        yield helper.make_node("Add", [f"m{i}", f"t{i}"], [f"a{i}"])
        yield helper.make_node("Tanh", [f"a{i}"], [f"t{i + 4}"])


def attention(count: int) -> Nodes:
    for i in range(0, count, 4):
        yield helper.make_node("Transpose", [f"t{i}"], [f"k{i}"], perm=[0, 1, 3, 2])
        yield helper.make_node("MatMul", [f"t{i}", f"k{i}"], [f"s{i}"])
        yield helper.make_node("Softmax", [f"s{i}"], [f"p{i}"])
        yield helper.make_node("MatMul", [f"p{i}", f"t{i}"], [f"t{i + 4}"])


def branches(count: int) -> Nodes:
    for i in range(count):
        yield helper.make_node("LeakyRelu", ["t0"], [f"b{i}"], alpha=i / count)
    yield helper.make_node("Concat", [f"b{i}" for i in range(count)], [f"t{count}"], axis=1)


def model_of(nodes: Callable[[int], Nodes], count: int) -> bytes:
    weights = {"w": np.random.default_rng(0).standard_normal((8, 8, 3, 3), np.float32), "tenth": np.float32(0.1)}
    graph = helper.make_graph(
        list(nodes(count)),
        nodes.__name__,
        [helper.make_tensor_value_info("t0", onnx.TensorProto.FLOAT, SHAPE)],
        [helper.make_empty_tensor_value_info(f"t{count}")],
        [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def least_seconds(work: Callable[[], object]) -> float:
    """CPU time, which other load on the machine changes least."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)
    return min(seconds)


def cost_of_building(model: bytes) -> tuple[float, float]:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = least_seconds(lambda: anybatch.build(model, device="cpu", threads=1))
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def in_own_process(model: bytes) -> tuple[float, float]:
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(cost_of_building, model).result()


def show(job: str, unit: str, small: float, large: float) -> None:
    print(f"{job:<52}{small:9.3f} to {large:8.3f} {unit:<4}{large / small:6.1f} times", flush=True)


def main() -> None:
    for nodes in (elementwise, residual, attention, branches):
        small, large = (in_own_process(model_of(nodes, count)) for count in (1_000, 10_000))
        for unit, *costs in zip(("s", "MiB"), small, large, strict=True):
            show(f"building {nodes.__name__}, 1,000 to 10,000 nodes", unit, *costs)

    engine = anybatch.build(model_of(residual, 200), device="cpu", threads=1)
    x = np.random.default_rng(1).standard_normal((1_000, *SHAPE[1:]), np.float32)
    show("running, batch 100 to 1,000", "s", *(least_seconds(lambda n=n: engine.run(x[:n])) for n in (100, 1_000)))


if __name__ == "__main__":
    main()
