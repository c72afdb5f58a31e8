"""`anybatch verify --html`."""

import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

import anybatch
from helpers import classifier, parse_model, random_array, run_command

MARKUP = "</title></text></svg><script>document.title='ran'</script><img src=x> & \"é\""


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(source)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


def verify(folder, *arguments, status=0):
    run_command("verify", *arguments, "--html", folder / "page.html", status=status)
    return Page((folder / "page.html").read_text())


@pytest.fixture
def page_with_markup_for_names(tmp_path):
    model = classifier()
    model.graph.input[0].name = model.graph.node[0].input[0] = f"input {MARKUP}"
    model.graph.output[0].name = model.graph.node[-1].output[0] = f"output {MARKUP}"
    model.graph.node[0].name = f"node {MARKUP}"
    anybatch.build(model, precision="int8", calib=random_array(16, 3, 32, 32)).save(tmp_path / "<b>.engine")
    return verify(tmp_path, tmp_path / "<b>.engine")


def test_names_stay_text(page_with_markup_for_names, tmp_path):
    page = page_with_markup_for_names
    assert all(f"{kind} {MARKUP}" in page.text for kind in ("input", "output", "node"))
    assert "<b>.engine" in page.text
    assert str(tmp_path) not in page.text
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_finds_the_same_text_and_plots(page_with_markup_for_names, tmp_path):
    offline = ["--headless", "--no-sandbox", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = ["chromium", *offline, f"--user-data-dir={tmp_path}/profile", "--dump-dom", tmp_path / "page.html"]
    shown = Page(subprocess.check_output(command, text=True))
    assert shown.text.split() == page_with_markup_for_names.text.split()
    assert shown.tags.count("svg") == page_with_markup_for_names.tags.count("svg") == 4


def test_histograms_show_the_chosen_range_and_what_it_clips(device, tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (16, 3, 32, 32)).astype(np.float32)
    x[0, 0, 0, 0] = 1
    anybatch.build(classifier(), device=device, precision="int8", calib=x, calib_method="minmax").save(tmp_path / "m")
    np.save(tmp_path / "louder.npy", 4 * x)
    page = verify(tmp_path, tmp_path / "m", tmp_path / "louder.npy", "--device", device)
    assert re.search(r"images\s+range 1, 7[45](\.\d)?% beyond", page.text)
    assert re.search(
        r"Passed on 16 samples.*logits: \d\.\d\de-0\d.*conv \dx\d \d+>16[^:]*: [\d.]+ ms", page.text, re.DOTALL
    )


def test_the_page_does_not_grow_with_the_weights(tmp_path):
    sizes = []
    for classes in (10, 50_000):
        onnx.save(classifier(classes=classes), tmp_path / "m.onnx")
        verify(tmp_path, tmp_path / "m.onnx", "--precision", "fp16")
        sizes.append((tmp_path / "page.html").stat().st_size)
    assert sizes[1] < sizes[0] + 200


def test_a_failure_is_on_the_page(tmp_path):
    onnx.save(parse_model("g (float[1,4] x) => (float[1,4] y) { y = Log(x) }"), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", random_array(3, 4))
    page = verify(tmp_path, tmp_path / "m.onnx", tmp_path / "x.npy", status=1)
    assert re.search(r"Failed on 3 samples.*NaN or Inf, first in 'y'", page.text, re.DOTALL)
