"""`anybatch run`: the files that it reads and the results that it writes."""

import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import anybatch
from helpers import COMMAND, classifier, ort_per_sample, parse_model, random_array, run_command, write_photographs

X = random_array(5, 3, 4, 2)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("negate (float[1,3,4,2] x) => (float[1,3,4,2] y) { y = Neg(x) }")
    onnx.save(classifier(), "classifier.onnx")


def save_model(text):
    onnx.save(parse_model(text), "model.onnx")


def results(*arguments, model="model.onnx"):
    run_command("run", model, *arguments, "-o", "result.npz")
    with np.load("result.npz") as arrays:
        return dict(arrays)


def refusal(*arguments, model="model.onnx"):
    before = set(Path().iterdir())
    message = run_command("run", model, *arguments, "-o", "result.npz", "--quiet", status=1).stderr
    assert message.startswith("error: ")
    assert set(Path().iterdir()) == before
    return message


def classify(*arguments, status=0):
    return run_command("run", "classifier.onnx", "--preprocess", "imagenet", *arguments, status=status)


def logits_of(files):
    return anybatch.build("classifier.onnx", preprocess="imagenet").run(files)["logits"]


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.save(file, X),
        lambda file: np.save(file, np.asfortranarray(X)),
        lambda file: np.save(file, X.astype(">f4")),
        lambda file: np.save(file, np.asfortranarray(X.astype(">f8"))),
        lambda file: np.lib.format.write_array(file, X, (3, 0)),
        lambda file: np.savez(file, x=X),
        lambda file: np.savez(file, X),
        lambda file: np.savez_compressed(file, labels=np.arange(5), x=X, names=np.array(["a", "b"])),
        lambda file: file.write(X.tobytes()),
    ],
    ids=["plain", "fortran", "big-endian", "all", "version 3", "npz", "nameless", "compressed", "raw"],
)
def test_arrays_as_people_save_them(write):
    with Path("données = 1").open("wb") as file:
        write(file)
    np.testing.assert_array_equal(results("données = 1", "--batch", 2)["y"], -X, strict=True)


def test_files_follow_each_other_and_one_sample_needs_no_batch_axis():
    Path("parts").mkdir()
    np.save("parts/a.npy", X[:2])
    np.save("parts/b.npy", X[2])
    np.save("c.npy", X[3:])
    np.testing.assert_array_equal(results("parts", "c.npy", "--batch", 4)["y"], -X)


def test_an_input_of_undeclared_rank_takes_any_batch():
    save_model("negate (float[] x) => (float[] y) { y = Neg(x) }")
    np.save("x.npy", X[:, :1])
    np.testing.assert_array_equal(results("x.npy", "--batch", 2)["y"], -X[:, :1], strict=True)
    np.testing.assert_array_equal(results("x.npy", "x.npy")["y"][5:], -X[:, :1], strict=True)


def test_an_npz_in_the_form_that_large_ones_have(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    for save in (np.savez, np.savez_compressed):
        save("x.npz", first=X[0], x=X)
        assert b"PK\6\6" in Path("x.npz").read_bytes()
        np.testing.assert_array_equal(results("x.npz")["y"], -X)


def test_samples_of_different_sizes_come_with_their_shapes():
    save_model("negate (float[1,T] x) => (float[1,T] y) { y = Neg(x) }")
    np.save("short.npy", np.float32([[1], [2]]))
    np.save("long.npy", np.float32([[3, 4]]))
    assert list(results("short.npy")) == ["y"]
    got = results("short.npy", "long.npy", "--batch", 2)
    assert (got["y"].tolist(), got["y.shape"].tolist()) == ([[-1, 0], [-2, 0], [-3, -4]], [[1], [1], [2]])
    rows = json.loads(run_command("run", "model.onnx", "short.npy", "long.npy", "--json").stdout)
    assert [row["outputs"]["y"] for row in rows] == [[-1], [-2], [-3, -4]]
    assert ".npz instead" in run_command("run", "model.onnx", "short.npy", "long.npy", "-o", "y.npy", status=1).stderr


def test_no_samples_give_empty_outputs():
    np.save("x.npy", X[:0])
    assert results("x.npy")["y"].shape == (0, 3, 4, 2)
    assert json.loads(run_command("run", "model.onnx", "x.npy", "--json").stdout) == []


def test_named_shared_and_time_major_inputs(device):
    save_model("scale (float[3,batch,2] x, int32 k) => (float[3,batch,2] y) { f = Cast<to = 1>(k) y = Mul(x, f) }")
    x = random_array(3, 7, 2)
    np.save("x.npy", x)
    np.save("k.npy", np.int64(4))
    np.savez("both.npz", x=x, k=4)
    for data in (["x=x.npy", "k=k.npy"], ["k=k.npy", "x.npy"], ["both.npz"]):
        np.testing.assert_array_equal(results(*data, "--batch", 3, "--device", device)["y"], 4 * x)
    assert "'k' is missing" in run_command("run", "model.onnx", "x=x.npy", status=1).stderr
    assert "not clear which input" in run_command("run", "model.onnx", "x.npy", status=1).stderr


def test_a_bare_sample_gives_bare_outputs():
    save_model("sum (float[3,4,2] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    np.save("one.npy", X[0])
    np.save("all.npy", X)
    np.testing.assert_allclose(results("one.npy", "--batch-axis", "new")["y"], X[0].sum(), atol=1e-5, strict=True)
    np.testing.assert_allclose(results("all.npy", "--batch-axis", "new")["y"], X.sum((1, 2, 3)), atol=1e-5)


def test_ragged_outputs_are_padded_alike_however_they_were_batched():
    save_model("find (float[1,4] x) => (int64[2,n] y) { y = NonZero(x) }")
    x = np.tril(np.ones((5, 4), np.float32), -1)
    np.save("x.npy", x)
    got = results("x.npy", "--batch", 2)
    assert got["y.shape"].tolist() == [[2, n] for n in range(5)]
    assert got["y"][:, 1].tolist() == [[0, 0, 0, 0], [0, 0, 0, 0], [0, 1, 0, 0], [0, 1, 2, 0], [0, 1, 2, 3]]
    rows = json.loads(run_command("run", "model.onnx", "x.npy", "--json").stdout)
    assert [row["outputs"]["y"] for row in rows] == [np.stack(x[i : i + 1].nonzero()).tolist() for i in range(5)]


def test_json_holds_exact_values_and_any_name():
    x = X.copy()
    x[0, 0, 0, 0] = np.nan
    np.save('a "b"\n.npy', x)
    rows = json.loads(run_command("run", "model.onnx", 'a "b"\n.npy', "--json", "--batch", 2).stdout)
    assert [row["file"] for row in rows] == [f'a "b"\n.npy[{i}]' for i in range(5)]
    np.testing.assert_array_equal(np.array([row["outputs"]["y"] for row in rows], np.float32), -x)


def npy_bytes(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "causes"),
    [
        ("x.npy", npy_bytes(X.transpose(0, 2, 3, 1)), ["[5, 4, 2, 3]", "NHWC"]),
        ("x.npy", npy_bytes(X[:, :2]), ["'x'", "[batch, 3, 4, 2]"]),
        ("x.npy", npy_bytes(X.astype(np.uint8)), ["uint8", "float32"]),
        ("x.npy", npy_bytes(X.astype(np.float64) * 1e300), ["float64", "cannot hold"]),
        ("x.npy", npy_bytes(X.astype(np.complex64)), ["not a plain number"]),
        ("x.npy", npy_bytes(X.astype(object)), ["Python objects"]),
        ("x.npy", npy_bytes(X)[:-1], ["cut short"]),
        ("x.npy", npy_bytes(X)[:40], ["header is damaged"]),
        ("x.npy", b"version https://git-lfs".ljust(96), ["Git LFS"]),
        ("x.npz", b"PK\3\4 and no more", ["damaged"]),
        ("x.bin", X.tobytes()[:-4], ["476 bytes", "96 bytes"]),
        ("x.bin", b"", ["0 bytes"]),
        ("x.jpg", b"", ["preprocess"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_file_that_does_not_fit_is_refused(name, content, causes):
    Path(name).write_bytes(content)
    message = refusal(name)
    assert all(cause in message for cause in causes), message


def test_wrong_names_and_counts_are_refused():
    save_model("add (float[1,2] a, float[1,2] b) => (float[1,2] y) { y = Add(a, b) }")
    np.savez("uneven.npz", a=random_array(3, 2), b=random_array(4, 2))
    np.savez("other.npz", c=random_array(3, 2))
    Path("empty").mkdir()
    assert "'a' has 3 samples and 'b' has 4" in refusal("uneven.npz")
    assert "holds 'c', but the model takes 'a', 'b'" in refusal("other.npz")
    assert "no input 'c'" in refusal("c=other.npz")
    assert "'absent.npy': No such file" in refusal("absent.npy")
    assert "'empty' is empty" in refusal("empty")


def test_a_flipped_bit_in_an_npz_is_noticed():
    np.savez("x.npz", x=X)
    content = bytearray(Path("x.npz").read_bytes())
    content[300] ^= 1
    Path("x.npz").write_bytes(content)
    assert "damaged" in refusal("x.npz")


def test_an_npz_that_unpacks_past_the_limit_is_refused_by_its_directory():
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_bytes(X))
        archive.infolist()[0].file_size = 17 << 30
    assert "limit of 16 GiB" in refusal("x.npz")


def test_a_folder_gives_its_images_in_order_and_says_where_each_row_came_from():
    files = [*write_photographs(Path("photos"), 4), *write_photographs(Path("photos/é 画"), 1)]
    Path("photos/labels.csv").write_text("file,class\n")
    Path("photos/._000.png").write_text("what macOS leaves behind")
    assert "skipped 1 of the 6 files" in classify("photos", "-o", "result.npz", "--batch", 2).stderr
    with np.load("result.npz") as got:
        assert got["files"].tolist() == [str(file) for file in files]
        np.testing.assert_array_equal(got["logits"], logits_of(files))
    classify(*files[::-1], "-o", "result.npy")
    np.testing.assert_array_equal(np.load("result.npy"), logits_of(files)[::-1])
    assert Path("result.npy.files.txt").read_text().splitlines() == [str(file) for file in files[::-1]]


def test_a_name_that_is_not_utf8_still_gets_its_row():
    Path("photos").mkdir()
    shutil.copy(write_photographs(Path(), 1)[0], os.fsdecode(b"photos/caf\xe9.png"))
    [row] = json.loads(classify("photos", "--json", "-o", "result.npz").stdout)
    assert [row["file"]] == np.load("result.npz")["files"].tolist() == ["photos/caf\ufffd.png"]


def test_an_unreadable_image_ends_the_run_or_is_skipped():
    files = write_photographs(Path("photos"), 5)
    bad = files.pop(3)
    bad.write_bytes(bad.read_bytes()[:100])
    message = refusal("photos", "--preprocess", "imagenet", "--batch", 2, model="classifier.onnx")
    assert str(bad) in message
    assert "--skip-bad" in message
    assert str(bad) in classify("photos", "--skip-bad", "--batch", 1, "-o", "result.npz").stderr
    with np.load("result.npz") as got:
        assert got["files"].tolist() == [str(file) for file in files]
        np.testing.assert_array_equal(got["logits"], logits_of(files))
    assert "none of the 1 images" in classify(bad, "--skip-bad", status=1).stderr


@pytest.mark.parametrize("layout", ["{}\n", "\ufeff{}", "\n{}\n\n"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", " \r\n\r\n"])
def test_top_classes_with_labels(layout, line_end):
    x = random_array(3, 3, 32, 32) + random_array(3, 3, 1, 1)
    np.save("x.npy", x)
    labels = [f"café, no. {i}" for i in range(10)]
    Path("labels.txt").write_bytes(layout.format(line_end.join(labels)).encode())
    rows = json.loads(classify("x.npy", "--top", 99, "--softmax", "--labels", "labels.txt", "--json").stdout)
    for row, logits in zip(rows, ort_per_sample("classifier.onnx", x)["logits"], strict=True):
        order = np.argsort(-logits)
        assert [(one["class"], one["label"]) for one in row["top"]] == [(i, labels[i]) for i in order]
        chances = np.exp(logits[order]) / np.exp(logits).sum()
        np.testing.assert_allclose([one["score"] for one in row["top"]], chances, rtol=1e-4)


def test_labels_and_top_must_fit_the_output():
    [file] = write_photographs(Path(), 1)
    name, best = classify(file, "--top", 1).stdout.splitlines()
    assert (name, int(best.split()[1])) == (str(file), logits_of([file]).argmax())
    Path("labels.txt").write_text("label\n" * 11)
    assert "11 labels" in classify(file, "--top", 1, "--labels", "labels.txt", status=1).stderr
    np.save("x.npy", X)
    assert "one score for each class" in refusal("x.npy", "--top", 1)


def test_a_failed_write_leaves_the_old_result_whole():
    np.save("x.npy", X)
    Path("result.npz").write_text("the old result")

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700))  # The rows fit; the archive round them does not.

    arguments = ["run", "model.onnx", "x.npy", "-o", "result.npz", "--device", "cpu"]
    assert "File too large" in run_command(*arguments, status=1, preexec_fn=limit_file_size).stderr
    assert Path("result.npz").read_text() == "the old result"
    assert not list(Path().glob(".*"))
    assert "one of the inputs" in run_command("run", "model.onnx", "x.npy", "-o", "x.npy", status=1).stderr


def test_an_array_larger_than_the_memory_in_use_is_streamed():
    save_model("top (float[1,65536] x) => (float[1,1] y) { y = ReduceMax<axes = [1]>(x) }")
    x = np.lib.format.open_memmap("x.npy", "w+", np.float32, (4096, 65536))  # 1 GiB, nearly all of it holes.
    x[::64, 0] = np.arange(64)
    x.flush()
    # A process inherits its parent's peak, so a small one starts the command.
    peak = "import resource as r, subprocess as s, sys; s.check_call(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    arguments = [COMMAND, "run", "model.onnx", "x.npy", "-o", "y.npy", "--device", "cpu", "--threads", "2"]
    assert int(subprocess.check_output([sys.executable, "-c", peak, *arguments])) * 1024 < x.nbytes / 3
    np.testing.assert_array_equal(np.load("y.npy")[::64, 0], np.arange(64))
