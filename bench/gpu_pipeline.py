"""Times what surrounds a model on a GPU: python bench/gpu_pipeline.py FOLDER_OF_JPEGS...

A call from Python on device tensors, a folder of JPEGs, NMS, and a new sequence length. Needs what bench/gpu.py needs.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import torch

import anybatch
from gpu import own_milliseconds
from gpu_models import MODELS

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from resnet import resnet

IMAGES = 20_000


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def time_calls(file: Path) -> None:
    engine, stream = anybatch.load(file), torch.cuda.current_stream().cuda_stream
    for batch in (1, 16):
        x = torch.randn(batch, 3, 224, 224, device="cuda")
        [alone] = own_milliseconds(file, [batch], profile=False)
        for name, options in {"waited for": {}, "queued": {"stream": stream}}.items():
            times = [seconds(lambda x=x, options=options: engine.run(x, **options), 50) for _ in range(9)]
            print(f"batch {batch}, {name}: {1e6 * statistics.median(times) - 1e3 * alone:+.1f} us on {alone:.3f} ms")


def time_folder(engine: Path, photographs: Path) -> None:
    originals, cores = sorted(photographs.resolve().glob("*.jpg")), len(os.sched_getaffinity(0))
    files = [originals[i % len(originals)] for i in range(IMAGES)]

    def rate_of(decode: Callable[[Path], object]) -> float:
        def decode_share(core: int) -> None:
            for file in files[core : IMAGES // 2 : cores]:
                decode(file)

        with ThreadPoolExecutor(cores) as pool:
            return IMAGES / 2 / seconds(lambda: list(pool.map(decode_share, range(cores))))

    rates = {"anybatch": rate_of(anybatch.Image.read), "Pillow": rate_of(lambda file: PIL.Image.open(file).load())}
    command = [sys.executable, "-m", "anybatch", "run", engine, *[photographs] * (IMAGES // len(originals))]
    log = subprocess.run([*command, "-o", engine.with_suffix(".npy")], capture_output=True, text=True, check=True)
    whole = float(re.findall(r"([\d.]+) a second", log.stderr)[-1])
    print(f"JPEGs a second: {whole:.0f} through ResNet-50, {whole / max(rates.values()):.0%} of decoding alone on")
    print(f"  {cores} cores: {json.dumps({name: round(rate) for name, rate in rates.items()})}")


def time_nms() -> None:
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 17]>
        nms (float[1,25200,4] boxes, float[1,25200,80] scores) => (int32[1,1] n, float[1,100,4] b, float[1,100] s,
                                                                   int32[1,100] c) {
            n, b, s, c = EfficientNMS_TRT<score_threshold = 0.25, iou_threshold = 0.45, max_output_boxes = 100,
                                          background_class = -1, box_coding = 1, score_activation = 0>(boxes, scores)
        }""")
    # As a detector gives them: 30 objects an image, each seen by 20 anchors, among faint scores.
    boxes, scores = 640 * torch.rand(16, 25200, 4), 0.1 * torch.rand(16, 25200, 80)
    for image in range(16):
        for anchors in torch.randperm(25200)[:600].view(30, 20):
            boxes[image, anchors] = torch.rand(4) * torch.tensor([640, 640, 100, 100]) + 20 + 4 * torch.rand(20, 4)
            scores[image, anchors, torch.randint(80, ())] = 0.3 + 0.7 * torch.rand(20)
    engine, inputs = anybatch.build(model, device="cuda"), {"boxes": boxes.cuda(), "scores": scores.cuda()}
    found = np.asarray(engine.run(inputs)["n"]).mean()
    print(f"NMS, 16 x 25,200 x 80: {1e3 * seconds(lambda: engine.run(inputs, stream=0), 200):.3f} ms, {found:.0f} kept")


def time_new_lengths(folder: Path) -> None:
    (model, inputs), file = MODELS["bert_base"](), folder / "bert.onnx"
    free = {"input_names": ["tokens"], "dynamic_axes": {"tokens": {1: "length"}}}
    torch.onnx.export(model, (inputs(1),), file, opset_version=17, dynamo=False, **free)
    engine = anybatch.build(file, device="cuda", precision="fp16", shapes="tokens:1x128")
    times = {n: seconds(lambda n=n: engine.run(np.arange(n)[None])) for n in (64, 37, 200, 9, 38, 511, 120)}
    print("BERT-base at a new length:", ", ".join(f"{n}: {each:.2f} s" for n, each in times.items()))


def main(*photographs: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "resnet50.engine"
        anybatch.build(resnet(50), device="cuda", precision="fp16", preprocess="imagenet").save(file)
        time_calls(file)
        for each in photographs:
            time_folder(file, Path(each))
        time_nms()
        time_new_lengths(Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
