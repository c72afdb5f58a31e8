"""`anybatch eval`: scores against NumPy and pycocotools, and labels as people save them."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import pytest

import anybatch
from helpers import classifier, coco_scores, parse_model, random_array, run_command, with_metadata

NAMES = ["ant", "bee", "cat", "dog, wild", "eel", "fox", "gnu", "hen"]
# The label of each picture, and how many classes the model prefers to it.
LABELS, RANKS = [3, 0, 7, 3, 5, 1], [0, 0, 0, 1, 4, 5]
FILES = [f"{i:03}.png" for i in (4, 2, 9, 1, 7, 30)]
SCORES = {"samples": 6, "top1": 3 / 6, "top5": 5 / 6}


def scores_for(label, rank):
    return np.insert(np.arange(7) * 20 + 10, label, 140 - 20 * rank)


def save_picture(file, pixels):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(np.uint8(pixels)).save(file)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    """With a model whose scores are the pixels of a picture."""
    monkeypatch.chdir(tmp_path)
    model = parse_model("g (float[batch, 1, 1, 8] x) => (float[batch, 8] y) { y = Flatten(x) }")
    anybatch.build(model, preprocess="stretch", device="cpu").save("m.engine")
    Path("names.txt").write_text("\n".join(NAMES))
    for file, label, rank in zip(FILES, LABELS, RANKS, strict=True):
        save_picture(f"val/{file}", [scores_for(label, rank)])


def evaluate(*arguments, model="m.engine"):
    return json.loads(run_command("eval", model, *arguments, "--json", "--device", "cpu").stdout)


def table(row, head=""):
    return head + "".join(
        row.format(i=i, file=file, number=int(file[:3]), label=label, name=NAMES[label])
        for i, (file, label) in enumerate(zip(FILES, LABELS, strict=True))
    )


TABLES = {
    "plain": table("{file},{label}\n", "file,class_index\n"),
    "spaces": table("val/{file}  {label}\n"),
    "german": table("{label},0;{file};;\r\n;;;\r\n", "\ufeffsep=;\r\nKlassen der Bilder;;;\r\nKlasse;Datei;;\r\n"),
    "windows": table("C:\\Data\\VAL\\{file}\t{label}\r"),
    "pandas": table("{i},./val/{file},{label}.0\n", ",file,y\n"),
    "names": table('"{file}", 5, "{name}" ,"a ""note"",\nof two lines"\n', "Image,Width,Label,Note\n"),
    "both": table('{file},{label},"{name}",{i}\n', "file,class id,class name,predicted class\n"),
    "pasted": table('{file}\xa0,"{name}"\n').replace(" ", "\xa0"),
    "numbers": table("{number},{label}\n", "id,label\n"),
    "in turn": "label\n" + "".join(f"{label}\n" for _, label in sorted(zip(FILES, LABELS, strict=True))),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_as_it_is_saved(kind):
    Path("t.csv").write_bytes(TABLES[kind].encode())
    found = evaluate("val", "--truth", "t.csv", "--labels", "names.txt", "--batch", 4)
    assert found.pop("intervals")["top1"] == pytest.approx([0.1876, 0.8124], abs=1e-4)  # Wilson's, for 3 of 6.
    assert found == SCORES | {"unlabelled": [], "missing": []}


@pytest.mark.parametrize(("of_files", "of_table"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_names_match_whether_accents_are_composed_or_not(of_files, of_table):
    blocks = [(0xC0, 0x250), (0x386, 0x4FA), (0x1E00, 0x1F00), (0x3040, 0x3100)]
    letters = [chr(code) for block in blocks for code in range(*block)] + list("가각힣한글")
    letters = "".join(x for x in letters if unicodedata.normalize("NFC", x) == x != unicodedata.normalize("NFD", x))
    rows = ""
    for first in range(0, len(letters), 20):
        name, label = letters[first : first + 20] + ".png", first // 20 % 8
        save_picture("accents/" + unicodedata.normalize(of_files, name), [scores_for(label, 0)])
        rows += f"{name},é{NAMES[label][:3]}\n"
    Path("t.csv").write_bytes(unicodedata.normalize(of_table, rows).encode())
    Path("names.txt").write_bytes(unicodedata.normalize(of_files, "\n".join(f"É{x[:3]}" for x in NAMES)).encode())
    found = evaluate("accents", "--truth", "t.csv", "--labels", "names.txt")
    assert (found["samples"], found["top1"], found["missing"]) == (rows.count("\n"), 1, [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table("{file},{name}\n").replace(", wild", ""), "line 1: 'dog' is none of the model's 8 classes"),
        (TABLES["plain"].replace(",7", ",8"), "line 4: '8' is none"),
        (TABLES["plain"] + "002.png,4\n", "line 8: '002.png' has another class"),
        (table("{file},{label},{i}\n", "file,a,b\n"), "no heading tells"),
        (table("{file},{label},{i}\n", "file,class,label\n"), "line 2: the class could be '3' or '0'"),
        (table("x{file},{label}\n"), "no class to any of the samples"),
        (table("{file},,{i}\n", "file,label,width\n"), "labels none of the samples"),
        ("1\n2\n", "2 classes in turn, but there are 6"),
        (TABLES["plain"].encode("utf-16").decode("latin-1"), "UTF-16"),
    ],
)
def test_a_table_in_doubt_is_refused(text, cause):
    Path("t.csv").write_bytes(text.encode("latin-1"))
    assert cause in run_command("eval", "m.engine", "val", "--truth", "t.csv", status=1).stderr


def test_what_lacks_its_partner_is_counted_and_named():
    Path("t.csv").write_text("gone.png,1\n" + table("{file},{label}\n").replace("030.png,1", "030.png,"))
    found = evaluate("val", "--truth", "t.csv")
    assert (found["samples"], found["top1"], found["top5"]) == (5, 0.6, 1)
    assert (found["unlabelled"], found["missing"]) == (["val/030.png"], ["gone.png"])
    done = run_command("eval", "m.engine", "val", "--truth", "t.csv")
    assert done.stdout.splitlines()[1].split()[:2] == ["top1", "0.6000"]
    assert "1 not scored, for want of a label: 'val/030.png'" in done.stderr
    assert "'gone.png'" in done.stderr


def test_a_name_that_two_files_have_is_refused():
    save_picture("val/more/002.png", [scores_for(0, 0)])
    Path("t.csv").write_text(TABLES["plain"])
    assert "could be" in run_command("eval", "m.engine", "val", "--truth", "t.csv", status=1).stderr
    Path("t.csv").write_text(TABLES["spaces"])
    assert evaluate("val", "--truth", "t.csv")["unlabelled"] == ["val/more/002.png"]


def test_folders_name_the_classes():
    for i, (label, rank) in enumerate(zip(LABELS, RANKS, strict=True)):
        for folder in (f"named/{NAMES[label].upper()}", f"numbered/{label}/deeper"):
            save_picture(f"{folder}/{i}.png", [scores_for(label, rank)])
    assert evaluate("named/", "--labels", "names.txt").items() >= SCORES.items()
    assert evaluate("numbered").items() >= SCORES.items()
    assert "'ANT' is none" in run_command("eval", "m.engine", "named", status=1).stderr
    for label in range(8):
        save_picture(f"sorted/n{label}/0.png", [scores_for(label, label % 2)])
    assert evaluate("sorted")["top1"] == 0.5


def test_arrays_with_labels_that_are_one_off():
    x = random_array(40, 1, 1, 8)
    x[..., 0] = -9
    np.save("x.npy", x)
    np.save("y.npy", x.argmax(-1).ravel())
    assert evaluate("x.npy", "--truth", "y.npy")["top1"] == 1
    Path("t.tsv").write_text("text\tlabel\n" + "".join(f"so, so\t{label - 1}\n" for label in np.load("y.npy")))
    assert "one above the label" in run_command("eval", "m.engine", "x.npy", "--truth", "t.tsv").stderr


def test_a_lower_precision_is_set_against_fp32():
    onnx.save(classifier(), "c.onnx")
    x = random_array(60, 3, 32, 32) + 2 * random_array(60, 3, 1, 1, seed=1)
    np.save("x.npy", x)
    run_command("build", "c.onnx", "--precision", "int8", "--calib", "x.npy", "--min-similarity", 0, "--device", "cpu")
    exact, rounded = (anybatch.load(file, device="cpu").run(x)["logits"] for file in ("c.onnx", "c.engine"))
    labels = np.where(np.arange(60) % 3, exact.argmax(1), 0)
    np.save("y.npy", labels)
    found = evaluate("x.npy", "--truth", "y.npy", model="c.engine")
    assert (found["top1"], found["fp32"]["top1"]) == tuple(np.mean(y.argmax(1) == labels) for y in (rounded, exact))
    odds = np.exp(np.float64([exact, rounded]))
    changes = np.ptp(odds / odds.sum(2, keepdims=True), axis=0).max(1)
    expected = [(f"x.npy[{i}]", pytest.approx(changes[i])) for i in np.argsort(-changes)[:5]]
    assert [(each["file"], each["change"]) for each in found["changed"]] == expected


IDS = [2, 5, 11]


@pytest.fixture
def detections():
    """Writes annotations, and pictures that spell out what a model finds: ties, crowds, and over 100 of a kind."""
    rng = np.random.default_rng(0)
    images, boxes, results = [], [], []
    for image in rng.permutation(14).tolist():
        truths = np.column_stack([rng.integers(0, 60, (9, 2)), rng.integers(10, 60, (9, 2)), rng.integers(0, 3, 9)])
        near = truths[rng.integers(0, 9, 128)]
        near[:, :4] = (near[:, :4] + rng.integers(-1, 2, (128, 4)) * rng.integers(0, 9, (128, 1))).clip(1, 63)
        near[:, 4] *= image != 3
        scores = rng.integers(1, 64, 128) * 4
        pixels = np.zeros((128, 128))
        pixels[:, :6] = np.column_stack([near[:, :2], near[:, :2] + near[:, 2:4], scores, near[:, 4]])
        save_picture(f"coco/{99 - image}.png", pixels)
        images.append({"id": image, "file_name": f"{99 - image}.png", "width": 128, "height": 128})
        for *box, k in truths[: image % 10].tolist():
            crowd = int(rng.random() < 0.15)
            boxes.append(
                {
                    "id": len(boxes) + 1,
                    "image_id": image,
                    "category_id": IDS[k],
                    "bbox": box,
                    "iscrowd": crowd,
                    "area": 9,
                }
            )
        for (*box, k), score in zip(near.tolist(), scores / 256, strict=True):
            results.append({"image_id": image, "category_id": IDS[k], "bbox": box, "score": score})
    categories = [{"id": number, "name": name} for number, name in zip(IDS, NAMES, strict=False)]
    Path("truth.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return results


def save_detector(numbers, **metadata):
    model = parse_model(
        """g (float[1, 1, 128, 128] x) => (float[1, 1, 128, 6] rows) {
            first = Slice(x, zero, five, three) scaled = Mul(first, scale) last = Slice(x, five, six, three)
            k = Cast<to = 7>(last) classes = Gather(numbers, k) rows = Concat<axis = 3>(scaled, classes) }""",
        zero=[0],
        three=[3],
        five=[5],
        six=[6],
        scale=np.float32([1, 1, 1, 1, 1 / 256]),
        numbers=np.float32(numbers),
    )
    onnx.save(with_metadata(model, **metadata), "d.onnx")


@pytest.mark.parametrize(
    ("numbers", "metadata"), [([0, 1, 2], {}), (IDS, {}), ([2, 0, 1], {"names": ["Bee", "Cat", "Ant"]})]
)
def test_average_precision_is_that_of_pycocotools(detections, numbers, metadata):
    save_detector(numbers, **metadata)
    found = evaluate("coco", "--truth", "truth.json", "--preprocess", "stretch", model="d.onnx")
    assert (found["ap"], found["ap50"]) == pytest.approx(coco_scores("truth.json", detections), abs=1e-12)
    assert 0 < found["intervals"]["ap"][0] < found["ap"] < found["intervals"]["ap"][1] < 1
    assert found["samples"] == 14


def test_annotations_that_do_not_fit(detections):
    command = ["eval", "d.onnx", "coco", "--preprocess", "stretch", "--truth"]
    save_detector([2, 2, 2])
    assert "--classes 3 if they are in the order" in run_command(*command, "truth.json", status=1).stderr
    Path("results.json").write_text(json.dumps(detections))
    assert "does not hold COCO annotations" in run_command(*command, "results.json", status=1).stderr
    Path("coco/99.png").rename("coco/other.png")
    save_picture("coco/98.png", np.zeros((256, 256)))
    done = run_command(*command, "truth.json", "--classes", 3, "--json", "--precision", "fp16")
    found = json.loads(done.stdout)
    assert (found["samples"], found["unlabelled"], found["missing"]) == (13, ["coco/other.png"], ["99.png"])
    assert "'coco/98.png' is 256 x 256, not 128 x 128" in done.stderr
