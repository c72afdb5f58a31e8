"""What an output may replace, and what an interrupted one leaves behind."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import pytest

import anybatch
from helpers import (
    CLASSIFIER_SAMPLES,
    COMMAND,
    classifier,
    constant_detector,
    parse_model,
    run_command,
    write_photographs,
    yolov8_head,
)

INT8 = "--precision int8 --calib-method minmax --min-similarity 0"
DETECT = "run yolo.onnx photos --preprocess yolo --detect"
TRTEXEC = "trtexec --duration=0 --warmUp=0"


@pytest.fixture(autouse=True)
def _files(in_folder_with_classifier):
    onnx.save(constant_detector(head=yolov8_head({5: (20, 30, 16, 8, 0.1, 0.8)})), "yolo.onnx")
    write_photographs(Path("photos"), 2)
    Path("rows").mkdir()
    np.save("rows/a.npy", CLASSIFIER_SAMPLES[:2])
    np.savez("expected.npz", logits=np.zeros((40, 10), np.float32))
    Path("link.npy").symlink_to("x.npy")
    os.link("x.npy", "hard.npy")
    Path("linked").symlink_to("rows")
    Path("y.npy.files.txt").write_text("class\n" * 10)
    Path("m.engine").write_bytes(b"ftrt" + bytes(100))
    Path("ultralytics.engine").write_bytes(b"\x02\0\0\0{}ftrt" + bytes(100))
    Path("annotations.json").write_text('{"images": []}')
    Path("notes.txt").write_text("a week of work")
    Path("c.cache").write_text("TRT-8602-EntropyCalibration2\nimages: 3c010a14\n")


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def assert_refused(line, cause):
    before = contents()
    done = run_command(*line.split(), status=1)
    assert cause in done.stderr
    assert "using c" not in done.stdout + done.stderr, "the build had begun"
    assert contents() == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("build m.onnx", "a TensorRT plan"),
        ("build m.onnx -o ultralytics.engine", "another kind"),
        ("build m.onnx -o yolo.onnx", "an ONNX model"),
        ("build m.onnx -o photos/000.png", "an image"),
        ("build m.onnx -o notes.txt", "another kind"),
        (f"build m.onnx {INT8} --calib images=x.npy -o hard.npy", "one of the inputs"),
        (f"build m.onnx {INT8} --calib x.npy -o new --save-calib-cache ./new", "two outputs"),
        (f"inspect m.onnx {INT8} --calib x.npy --save-calib-cache rows/../m.onnx", "the model itself"),
        (f"bench m.onnx {INT8} --calib c.cache --save-calib-cache c.cache", "one of the inputs"),
        ("run m.onnx link.npy -o x.npy", "one of the inputs"),
        ("run m.onnx linked -o rows/a.npy", "one of the inputs"),
        (f"run m.onnx x.npy {INT8} --calib rows -o linked/a.npy", "one of the inputs"),
        ("run m.onnx rows --top 1 --labels y.npy.files.txt -o y.npy", "one of the inputs"),
        (f"{DETECT} -o annotations.json", "another kind"),
        ("verify m.onnx x.npy --expect expected.npz --html expected.npz", "one of the inputs"),
        ("verify m.onnx --html notes.txt", "another kind"),
        (f"{TRTEXEC} --onnx=m.onnx --saveEngine=m.engine", "a TensorRT plan"),
        (f"{TRTEXEC} --onnx=m.onnx --exportTimes=m.onnx", "the model itself"),
        (f"{TRTEXEC} --onnx=m.onnx --loadInputs=images:notes.txt --exportOutput=notes.txt", "one of the inputs"),
        (f"{TRTEXEC} --onnx=m.onnx --int8 --calib=c.cache --exportProfile=c.cache", "one of the inputs"),
        (f"{TRTEXEC} --onnx=m.onnx --exportLayerInfo=yolo.onnx", "an ONNX model"),
    ],
)
def test_an_input_or_a_file_of_another_kind_is_kept(line, cause):
    assert_refused(line, cause)


def test_weights_are_kept_even_if_they_look_like_an_output():
    onnx.save(classifier(), "split.onnx", save_as_external_data=True, location="w.npy", size_threshold=0)
    assert_refused("run split.onnx x.npy -o w.npy", "the model's weights")


def test_drawing_keeps_photographs():
    run_command(*DETECT.split(), "--draw", "photos")
    assert_refused(f"{DETECT} --draw photos", "one of the inputs")
    Path("drawn").mkdir()
    PIL.Image.new("RGB", (8, 8)).save("drawn/001.boxes.jpg")
    assert_refused(f"{DETECT} --draw drawn", "an image")


@pytest.mark.parametrize(
    "line",
    [
        f"build m.onnx {INT8} --calib x.npy -o new.engine --save-calib-cache c.cache",
        "run m.onnx rows -o y.npy",
        "run m.onnx photos --preprocess imagenet -o photos/result.npz",
        f"{DETECT} -o found.json --draw drawn",
        f"{DETECT} -o none.json --score-threshold 1",
        "verify m.onnx --html page.html",
        f"{TRTEXEC} --onnx=m.onnx --saveEngine=e --exportOutput=o --exportTimes=t --exportLayerInfo=l",
        f"{TRTEXEC} --onnx=m.onnx --exportProfile=p",
    ],
    ids=lambda line: line.split()[-1],
)
def test_our_own_earlier_output_is_replaced(line):
    before = contents()
    run_command(*line.split())
    written = {file: content for file, content in contents().items() if content != before.get(file)}
    for file in written:
        os.utime(file, (0, 0))
    run_command(*line.split())
    assert written
    assert all(file.stat().st_mtime > 0 for file in written)


def test_the_library_keeps_files_too():
    engine, before = anybatch.build("m.onnx", device="cpu"), contents()
    for file in ["m.onnx", "m.engine", "x.npy", "photos/000.png"]:
        with pytest.raises(anybatch.Error, match="would replace"):
            engine.save(file)
        with pytest.raises(anybatch.Error, match="would replace"):
            anybatch.build("m.onnx", precision="int8", calib=iter(pytest.fail, None), save_calib_cache=file)
    with pytest.raises(anybatch.Error, match="one of the inputs"):
        anybatch.build("m.onnx", precision="int8", calib="c.cache", save_calib_cache="c.cache")
    assert contents() == before
    engine.save("own.engine")
    anybatch.load("own.engine", device="cpu").save("own.engine")


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_no_temporary_file(interrupt):
    text = "g (float[1,1] x) => (float[1,1000000] y) <int64[2] wide = {1, 1000000}> { y = Expand(x, wide) }"
    onnx.save(parse_model(text), "m.onnx")
    np.save("x.npy", np.arange(16, dtype=np.float32)[:, None])
    out = Path("out").resolve()
    out.mkdir()

    def files_open_in_folder(process):
        try:
            return sum(link.readlink().parent == out for link in Path(f"/proc/{process.pid}/fd").iterdir())
        except OSError:
            return 0

    command = [COMMAND, "run", "m.onnx", "x.npy", "-o", "out/y.npz", "--device", "cpu", "-q"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(interrupt, signal.SIG_DFL)) as process:
        while process.poll() is None and files_open_in_folder(process) < 2:  # The spool, and then the archive.
            pass
        process.send_signal(interrupt)
    assert process.returncode in (-interrupt, 0)
    assert [np.load(file)["y"].shape for file in out.iterdir()] in ([], [(16, 1000000)])
    shutil.rmtree(out)
