"""Programs that were written for Triton, unchanged, against the server."""

import os
import re
import subprocess
import sys

import onnx
import pytest

from helpers import ROOT, classifier, constant_detector, random_pixels, yolov8_head
from servers import Server, both_protocols

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def perf_analyzer():
    """The last release that runs on Debian 12, with the two libraries that its wheel lacks."""
    folder = ROOT / "build" / "perf-analyzer"
    if not (folder / "lib").exists():
        packages = ["tritonclient==2.51.0", "nvidia-pytriton==0.7.0"]
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, *packages], check=True)
        (folder / "lib").mkdir()
        for name in ("libb64.so.0d", "libcudart.so.12"):
            (folder / "lib" / name).symlink_to(next(folder.glob(f"nvidia_pytriton.libs/{name.partition('.')[0]}*")))
    return folder


@both_protocols
def test_perf_analyzer(perf_analyzer, protocol, tmp_path):
    onnx.save(classifier(), tmp_path / "net.onnx")
    with Server(tmp_path / "net.onnx") as server:
        flags = f"-m net -i {protocol} -u {getattr(server, protocol)} -b 2 --concurrency-range 4 -p 200 -s 999"
        env = os.environ | {"LD_LIBRARY_PATH": str(perf_analyzer / "lib")}
        output = subprocess.check_output([perf_analyzer / "bin" / "perf_analyzer", *flags.split()], env=env, text=True)
    samples, requests = (
        int(re.search(rf"{name} count: (\d+)", output)[1]) for name in ("Inference", "Successful request")
    )
    assert samples == 2 * requests > 0


@both_protocols
def test_ultralytics(protocol, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    ultralytics = pytest.importorskip("ultralytics")
    model = constant_detector(output0=yolov8_head({5: (20, 30, 16, 8, 0.1, 0.8)}))
    metadata = {"task": "detect", "stride": "32", "batch": "1", "imgsz": "[64, 64]", "names": "{0: 'cat', 1: 'dog'}"}
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, tmp_path / "yolo.onnx")
    with Server(tmp_path / "yolo.onnx") as server:
        yolo = ultralytics.YOLO(f"{protocol}://{getattr(server, protocol)}/yolo", task="detect")
        [result] = yolo(random_pixels(64, 64), imgsz=64)
    assert result.boxes.xywh.tolist() == [[20, 30, 16, 8]]
    assert result.names[int(result.boxes.cls)] == "dog"
