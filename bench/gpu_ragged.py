"""Times lists of unlike lengths, and sizes never seen, in FP16 on a GPU. Prints a Markdown table.

    python bench/gpu_ragged.py
    python bench/gpu_ragged.py bert gpt2

Needs PyTorch, torchvision and transformers. The weights are random. Inputs and outputs are on the host, but for the
decoder's and the pictures'. Each figure is a median, unless it is a first call.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
import transformers

import anybatch

sys.path.append(str(Path(__file__).parents[1] / "tests" / "exporters"))
import sequence_models

# What was timed, and its milliseconds.
Rows = Iterator[tuple[str, float]]

TEXTS = 256
SORTED_BATCHES = (16, 32, 64)


def milliseconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


def median(work: Callable[[], Any], turns: int = 15) -> float:
    return statistics.median(milliseconds(work) for _ in range(turns))


def require_close(got: Any, expected: torch.Tensor) -> None:
    reference = expected.float().cpu().numpy()
    error = np.linalg.norm(np.asarray(got) - reference) / np.linalg.norm(reference)
    if not error < 0.02:
        sys.exit(f"the result differs from PyTorch's by {error:.3f}")


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
        return self.network(ids, attention_mask=mask).last_hidden_state


def export_encoder(network: Any, path: Path) -> None:
    network.network.set_attn_implementation("eager")
    ids = torch.ones(2, 9, dtype=torch.int64)
    names = {"input_names": ["ids", "mask"], "output_names": ["tokens"]}
    free = {name: {0: "batch", 1: "length"} for name in ("ids", "mask", "tokens")}
    torch.onnx.export(network, (ids, ids.tril()), path, **names, dynamic_axes=free, dynamo=False, opset_version=17)


def time_texts(engine: anybatch.Engine, network: Any) -> Rows:
    generator = np.random.default_rng(0)
    lengths = np.clip(generator.lognormal(np.log(67), 0.7, TEXTS), 4, 512).astype(int)
    texts = [generator.integers(1000, 30000, length) for length in lengths]
    listed = {"ids": texts, "mask": [np.ones_like(text) for text in texts]}
    yield f"{TEXTS} texts, the first call", milliseconds(lambda: engine.run(listed))
    yield f"{TEXTS} texts", median(lambda: engine.run(listed))
    block = generator.integers(1000, 30000, (TEXTS, round(lengths.mean())))
    yield "As many tokens at one length", median(lambda: engine.run({"ids": block, "mask": np.ones_like(block)}))

    network.half()

    def peer(batch: int) -> list[torch.Tensor]:
        results = []
        for members in np.argsort(lengths).reshape(-1, batch):
            padded = np.stack([np.pad(texts[i], (0, lengths[members[-1]] - lengths[i])) for i in members])
            ids = torch.from_numpy(padded).cuda()
            results.append(network(ids, ids > 0).cpu())
        return results

    require_close(engine.run(listed)["tokens"][lengths.argmin(), : lengths.min()], peer(16)[0][0, : lengths.min()])
    yield "PyTorch, sorted and padded batches", min(median(partial(peer, batch), 5) for batch in SORTED_BATCHES)


def time_clips(engine: anybatch.Engine, network: Any) -> Rows:
    generator = np.random.default_rng(0)
    clips = [generator.standard_normal(n, np.float32) for n in generator.integers(16_000, 240_000, 32)]
    expected = network(torch.from_numpy(clips[1])[None].cuda()).logits[0]
    require_close(engine.run(clips)["logits"][1, : len(expected)], expected)
    yield "32 clips of 1 to 15 s", median(lambda: engine.run(clips))
    block = generator.standard_normal((len(clips), sum(map(len, clips)) // len(clips)), np.float32)
    yield "As many frames at one length", median(lambda: engine.run(block))


def time_steps(engine: anybatch.Engine, network: Any) -> Rows:
    caches = [spec.name for spec in engine.inputs[3:]]
    ids = np.random.default_rng(0).integers(50_000, size=(1, 1000))
    mask, positions = np.ones_like(ids), np.arange(ids.size)[None]
    past: list[Any] = [torch.zeros(1, 12, 0, 64, device="cuda") for _ in caches]
    logits = None

    def step(first: int, end: int) -> None:
        nonlocal logits, past
        tokens = {"ids": ids[:, first:end], "mask": mask[:, :end], "positions": positions[:, first:end]}
        logits, *past = engine.run(tokens | dict(zip(caches, past, strict=True))).values()

    step(0, 8)
    step(8, 9)
    times = [milliseconds(partial(step, i, i + 1)) for i in range(9, ids.size)]
    require_close(logits, network(torch.from_numpy(ids).cuda(), logits_to_keep=1).logits)
    yield "A step at a new length, mean up to 1,000 tokens", statistics.mean(times)
    yield "The same, median of the last 100", statistics.median(times[-100:])


class Segmenter(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = torchvision.models.segmentation.fcn_resnet50(weights_backbone=None)
        for layer in self.network.modules():
            if isinstance(layer, torchvision.models.resnet.Bottleneck):
                layer.bn3.weight.data.fill_(0.2)  # Or random weights would overflow FP16.

    def forward(self, x: torch.Tensor) -> Any:
        return self.network(x)["out"]


def export_segmenter(network: Any, path: Path) -> None:
    free = {"x": {0: "batch", 2: "height", 3: "width"}}
    x = torch.zeros(1, 3, 64, 64)
    torch.onnx.export(network, (x,), path, input_names=["x"], dynamic_axes=free, dynamo=False, opset_version=17)


def time_pictures(engine: anybatch.Engine, network: Any) -> Rows:
    pictures = [
        torch.randn(1, 3, *size, device="cuda") for size in np.random.default_rng(0).integers(300, 700, (20, 2))
    ]
    require_close(*engine.run(pictures[0]).values(), network(pictures[0]))
    new, known = zip(
        *((milliseconds(partial(engine.run, x)), median(partial(engine.run, x), 5)) for x in pictures[1:]), strict=True
    )
    yield "A picture of a new size, mean", statistics.mean(new)
    yield "Of a known size", statistics.mean(known)
    yield "The most that a new size added", float(np.subtract(new, known).max())


def export_eagerly(export: Callable[[Any, Path], None], network: Any, path: Path) -> None:
    network.set_attn_implementation("eager")
    export(network, path)


# How each is made, exported and timed.
MODELS: dict[str, tuple[Callable[[], Any], Callable[[Any, Path], None], Callable[[anybatch.Engine, Any], Rows]]] = {
    "bert": (Encoder, export_encoder, time_texts),
    "wav2vec2": (
        lambda: transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config()),
        partial(export_eagerly, sequence_models.export_speech),
        time_clips,
    ),
    "gpt2": (
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()),
        partial(export_eagerly, sequence_models.export_decoder),
        time_steps,
    ),
    "fcn_resnet50": (Segmenter, export_segmenter, time_pictures),
}


def network_of(name: str) -> Any:
    torch.manual_seed(0)
    return MODELS[name][0]().eval()


@torch.no_grad()
def exported(name: str, folder: Path) -> Path:
    path = folder / f"{name}.onnx"
    if not path.exists():
        MODELS[name][1](network_of(name), path)
    return path


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {' '.join(MODELS)}")
    parser.add_argument("--exports", type=Path, default=Path("build"), help="keeps the exported models")
    arguments = parser.parse_args()

    print(f"| Model | Work, on {torch.cuda.get_device_name()} | Milliseconds |\n| --- | --- | ---: |")
    for name in arguments.models:
        network = network_of(name).cuda()
        engine = anybatch.build(exported(name, arguments.exports), device="cuda", precision="fp16")
        for work, time_taken in MODELS[name][2](engine, network):
            print(f"| {name} | {work} | {time_taken:.2f} |", flush=True)


if __name__ == "__main__":
    main()
