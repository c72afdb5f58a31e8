"""Writes valid inputs for each fuzzer to start from: python tests/fuzz/seeds.py FOLDER."""

import gzip
import io
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
from onnx.backend.test.case.node import collect_testcases
from tritonclient.grpc import service_pb2

import anybatch

SMALL_NETWORK = Path(__file__).parent / "inputs" / "model" / "small-network"
LARGEST_MODEL = 4096
SAMPLES = np.random.default_rng(0).standard_normal((2, 3, 4, 4)).astype(np.float32)


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def models():
    """ONNX's node tests, and each again with all operands but the first as constants, which a fuzzer can change."""
    for case in collect_testcases(None):
        graph, operands = case.model.graph, case.data_sets[0][0]
        if "expanded" in case.name or sum(getattr(x, "nbytes", 0) for x in operands) > 4 * LARGEST_MODEL:
            continue
        yield case.model.SerializeToString()
        if len(operands) > 1 and all(isinstance(x, np.ndarray | np.generic) for x in operands):
            constants = zip(operands[1:], graph.input[1:], strict=True)
            graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), info.name) for x, info in constants)
            del graph.input[1:]
            yield case.model.SerializeToString()


def engines(folder):
    for options in [
        {"preprocess": "imagenet size=8", "batch_axis": {"x": 0}},
        {"precision": "fp16", "layer_precision": {"*": "fp32"}, "shapes": "x:1x3x6x6"},
        {"precision": "int8", "calib": SAMPLES, "preprocess": "yolo size=32"},
    ]:
        anybatch.build(SMALL_NETWORK, device="cpu", **options).save(folder / "engine.tmp")
        yield (folder / "engine.tmp").read_bytes()
    (folder / "engine.tmp").unlink()


def data():
    for array in [SAMPLES, SAMPLES[0], np.asfortranarray(SAMPLES), SAMPLES.astype(">f8"), np.eye(3, dtype=int), [True]]:
        yield saved(np.save, array)
    yield SAMPLES.tobytes()
    yield saved(np.savez, x=SAMPLES, names=["a", "b"])
    yield saved(np.savez_compressed, np.eye(4, dtype=np.float16))
    picture = PIL.Image.fromarray(np.arange(72, dtype=np.uint8).reshape(4, 6, 3))
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    kinds = {
        "JPEG": "RGB L CMYK",
        "PNG": "RGBA P 1",
        "BMP": "RGB P",
        "GIF": "P",
        "WEBP": "RGBA",
        "TIFF": "RGBA P 1 CMYK",
    }
    for kind, modes in kinds.items():
        for mode in modes.split():
            yield saved(picture.convert(mode).save, kind, exif=turned, progressive=mode == "L")
    for kind in ["GIF", "WEBP", "TIFF"]:
        yield saved(picture.save, kind, save_all=True, append_images=[picture.rotate(90)], lossless=True)
    for compression in ["tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg"]:
        yield saved(picture.save, "TIFF", compression=compression)
    for kind in ["PNG", "TIFF"]:
        yield saved(PIL.Image.fromarray(np.arange(24, dtype=np.uint16).reshape(4, 6) * 2700).save, kind)
    yield b"a,b\r\n1.5,2\r\n"


def options():
    for text in [
        "TRT-8602-EntropyCalibration2\r\nx: 3c010a14\r\n(Unnamed Layer* 1) [Relu]_output: 7f800000\r\n",
        "--onnx=m --fp16 --optShapes='x':2x3x8x8 --loadInputs=x:a.bin --percentile=50,99.9 --workspace=1 --device=0",
        "--int8 --calib=c --precisionConstraints=obey --layerPrecisions=*:fp16 --calib-method=entropy",
        "--preprocess=imagenet,resize=9,crop=8,bicubic,bgr --shapes=x:1x3x8x8 --batch-axis=x:0 --tune-batch=1,2",
        "--preprocess=letterbox,size=8x16,pad=3,top-left,mean=1,2,3,std=2,scale=1/255 --max-memory=1.5MiB --threads=2",
        "--precision=int8 --min-similarity=0.9 --layer-precision=*:fp32 --preprocess=yolo,size=32 --batch_axis=new",
    ]:
        yield text.replace(" --", "\n--").encode()


def requests():
    def message(datatype, **contents):
        inputs = [{"name": "x", "datatype": datatype, "shape": [1, 2], "contents": contents}]
        outputs = [{"name": "y", "parameters": {"classification": {"int64_param": 2}}}]
        return service_pb2.ModelInferRequest(model_name="m", id="7", inputs=inputs, outputs=outputs)

    def text(datatype, **data):
        inputs = [{"name": "x", "datatype": datatype, "shape": [1, 2], **data}]
        outputs = [{"name": "x", "parameters": {"classification": 2, "binary_data": False}}]
        parameters = {"binary_data_output": True, "timeout": 5}
        return json.dumps({"id": "7", "inputs": inputs, "outputs": outputs, "parameters": parameters}).encode()

    for datatype, field, values in [
        ("BOOL", "bool", [True, False]),
        ("INT8", "int", [-128, 5]),
        ("UINT64", "uint64", [2**64 - 1, 0]),
        ("FP16", "fp32", [0.5, -np.inf]),
        ("FP32", "fp32", [np.nan, -1e30]),
        ("FP64", "fp64", [np.inf, 0.1]),
    ]:
        yield b"j" + text(datatype, data=[values])
        yield b"z" + gzip.compress(text(datatype, data=values), mtime=0)
        yield b"p" + message(datatype, **{f"{field}_contents": values}).SerializeToString()
    yield b"p" + message("BYTES", bytes_contents=[b"ab", b""]).SerializeToString()
    for datatype, raw in {"BF16": b"\1\2\3\4", "BOOL": b"\0\7", "BYTES": b"\2\0\0\0ab\0\0\0\0"}.items():
        yield b"j" + text(datatype, parameters={"binary_data_size": len(raw)}) + b"\0" + raw
        yield (
            b"p"
            + message(datatype).SerializeToString()
            + service_pb2.ModelInferRequest(raw_input_contents=[raw]).SerializeToString()
        )


def main(folder):
    warnings.simplefilter("ignore")
    small_models = (model for model in models() if len(model) <= LARGEST_MODEL)
    kinds = {
        "model": small_models,
        "engine": engines(folder),
        "data": data(),
        "options": options(),
        "request": requests(),
    }
    for name, seeds in kinds.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (folder / name / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
