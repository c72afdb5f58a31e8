"""Which files are samples, and how many there may be: text, other formats, folders and long lists."""

import gzip
import io
import pickle
import resource
import wave
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import pytest

import anybatch
from helpers import (
    constant_detector,
    parse_model,
    random_array,
    random_pixels,
    run_command,
    run_script,
    write_photographs,
    yolov8_head,
)

pytestmark = pytest.mark.usefixtures("in_folder_with_classifier")

TABLE = "5.1,3.5,1.4,0.2\n4.9,3.0,1.4,0.2\n"
TYPES = {"float32": "float", "float16": "float16", "uint8": "uint8", "int32": "int32"}


def save_identity(dtype="float32", size=1):
    declared = f"{TYPES[dtype]}[1,{size}]"
    onnx.save(parse_model(f"same ({declared} x) => ({declared} y) {{ y = Identity(x) }}"), "same.onnx")


def results(*data, **options):
    run_command("run", "same.onnx", *data, "-o", "y.npz", **options)
    return np.load("y.npz")


def wav_bytes():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(range(64)))
    return file.getvalue()


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("rows.CSV", b"1234", "text"),
        ("rows.bin", TABLE.encode(), "text"),
        ("rows", ("Länge;Größe\r\n" + "5,1;3,5\r\n" * 3).encode("latin-1"), "text"),
        ("rows.dat", ("\ufeffname,size\n" + "setosa,5.1\n" * 3).encode(), "text"),
        ("rows.raw", ("name,size\n" + "虹彩,5.1\n" * 3).encode("shift_jis"), "text"),
        ("notes", "Первая строка\nи ещё одна\n".encode(), "text"),
        ("rows.txt", TABLE.replace(",", "\t").encode("utf-16"), "text"),
        ("rows.data", b"[[5.1, 3.5, 1.4, 0.2]]", "text"),
        ("rows.bin", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ("rows.gz", gzip.compress(TABLE.encode()), "a gzip archive"),
        ("rows", pickle.dumps(np.ones(4)), "a Python pickle"),
        ("sound", wav_bytes(), "a WAV recording"),
        ("input_0.pb", onnx.numpy_helper.from_array(np.ones(4)).SerializeToString(), "a protobuf message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_not_taken_for_raw_samples(name, content, format, dtype):
    save_identity(dtype)
    Path(name).write_bytes(content)
    assert f"'{name}' is {format}" in run_command("run", "same.onnx", name, status=1).stderr


def test_text_is_refused_for_calibration_and_by_trtexec():
    save_identity(size=8)
    Path("rows.bin").write_text(TABLE)
    with pytest.raises(anybatch.Error, match=r"(?s)'rows.bin' is text.*numpy.loadtxt"):
        anybatch.build("same.onnx", precision="int8", calib="rows.bin")
    assert "is text" in run_command("trtexec", "--onnx=same.onnx", "--loadInputs=x:rows.bin", status=1).stderr


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x.bin", np.full(64, 0.7, np.float32)),
        ("x", np.full(64, 0.1, np.float16)),
        ("x.txt", random_array(64)),
        ("x", np.int32([49, 44, 50, 10] * 4)),
        ("x", np.arange(32, 127, dtype=np.uint8)),
        ("x", np.arange(48, 58, dtype=np.uint8)),
        ("x", np.uint8([10, 200] * 50)),
        ("x.bin", np.frombuffer(b"What a model of bytes reads,\nline by line.\n", np.uint8)),
    ],
)
def test_raw_samples_run_even_if_they_are_printable(name, values):
    save_identity(values.dtype.name)
    values.tofile(name)
    np.testing.assert_array_equal(results(name)["y"].ravel(), values)


def test_linked_folders_are_read_once_each():
    save_identity()
    for value, folder in enumerate(["rows/own", "elsewhere", "elsewhere/deep"]):
        Path(folder).mkdir(parents=True)
        np.save(f"{folder}/a.npy", np.float32([value]))
    links = {"rows/alias": "own", "rows/far": "../elsewhere", "rows/too": "../elsewhere/deep", "rows/own/up": ".."}
    for link, target in (links | {"elsewhere/back": "../rows", "rows/loop": "loop", "rows/broken": "none"}).items():
        Path(link).symlink_to(target)
    got = results("rows")
    assert got["files"].tolist() == ["rows/far/a.npy", "rows/far/deep/a.npy", "rows/own/a.npy"]
    assert got["y"].ravel().tolist() == [1, 2, 0]


def test_more_arrays_than_descriptors_keep_their_names():
    save_identity()
    Path("rows").mkdir()
    for i in range(150):
        with Path(f"rows/{i}.{'npz' if i % 3 else 'npy'}").open("wb") as file:
            [np.save, np.savez, np.savez_compressed][i % 3](file, np.float32([[i], [-i]]))

    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))

    files = sorted(map(str, Path("rows").iterdir()))
    for data in (["rows"], files):
        got = results(*data, "--batch", 7, "--device", "cpu", preexec_fn=few_descriptors)
        assert got["files"].tolist() == [f"{file}[{row}]" for file in files for row in (0, 1)]
        assert got["y"].ravel().tolist() == [sign * int(Path(file).stem) for file in files for sign in (1, -1)]


def test_a_long_list_of_files_gives_what_its_images_give(device):
    files = write_photographs(Path("photos"), 21)
    text = """g (float[1,3,H,W] x, float[1,1] k, float[3,1,1] shift) => (float[1,3,H,W] y, float[1,1] z) {
        y = Add(x, shift) z = Neg(k) }"""
    axes = {"x": 0, "k": 0, "shift": "none"}
    engine = anybatch.build(parse_model(text), preprocess="stretch", batch_axis=axes, device=device)
    others = {"k": random_array(21, 1), "shift": random_array(3, 1, 1)}
    expected = engine.run({"x": [anybatch.Image.read(file) for file in files], **others})
    got = engine.run({"x": [anybatch.Image.read(files[0]), *files[1:]], **others})
    assert list(got) == list(expected) == ["y", "y.shape", "z"]
    for name, values in expected.items():
        np.testing.assert_array_equal(got[name], values, strict=True)
    with pytest.raises(anybatch.Error, match="'x' has 20 samples, but 'k' has 21"):
        engine.run({"x": files[1:], **others})
    with pytest.raises(anybatch.Error, match=r"absent\.png"):
        engine.run({"x": [*files[1:], "absent.png"], **others})


def test_boxes_of_a_long_list_are_in_each_images_own_pixels():
    detector = constant_detector(head=yolov8_head({5: (32, 32, 32, 16, 0.1, 0.8)}))
    files = write_photographs(Path("photos"), 7) * 150
    found = anybatch.detect(anybatch.build(detector, preprocess="stretch"), files)
    sizes = np.array([PIL.Image.open(file).size for file in files[:7]] * 150)
    np.testing.assert_allclose([one.box for [one] in found], np.hstack([sizes * (0.25, 0.375), sizes * (0.75, 0.625)]))


def test_neither_photographs_nor_their_tensors_pile_up():
    PIL.Image.new("RGB", (3000, 2000)).save("large.jpg")
    PIL.Image.fromarray(random_pixels(8, 8)).save("small.png")
    text = "g (float[1,3,640,640] x) => (float[1,3,1,1] y) { y = GlobalAveragePool(x) }"
    onnx.save(parse_model(text), "pool.onnx")
    onnx.save(constant_detector(head=yolov8_head({})), "yolo.onnx")
    run_script("""
        def peak():
            return next(int(line.split()[1]) >> 10 for line in open('/proc/self/status') if 'VmHWM' in line)

        settings = {'device': 'cpu', 'threads': 2, 'preprocess': 'yolo'}
        before, large = peak(), ['large.jpg'] * 24  # 412 MiB of pixels.
        anybatch.build('m.onnx', precision='fp16', calib={'images': large}, **settings).run(large)
        anybatch.detect(anybatch.build('yolo.onnx', **settings), large)
        anybatch.build('pool.onnx', **settings).run(['small.png'] * 100)  # 469 MiB of tensors.
        assert peak() - before < 300, peak() - before
    """)
