"""Decoding and preprocessing, judged by Pillow, OpenCV and NumPy through a model that returns its input."""

import io
import pickle
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

import anybatch
from helpers import parse_model, random_pixels

MEAN = np.array([0.485, 0.456, 0.406])
STD = np.array([0.229, 0.224, 0.225])


def tensor_of(image, preprocess, shape="1,H,W,3", dtype="uint8"):
    model = parse_model(f"same ({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")
    return anybatch.build(model, device="cpu", preprocess=preprocess).run([image])["y"][0]


def decoded(file):
    return anybatch.Image.read(file).pixels.squeeze()


@pytest.mark.parametrize("size", [(375, 500), (500, 333), (256, 341), (97, 60), (224, 224), (3, 900)])
def test_imagenet_gives_the_bytes_of_torchvision(size):
    pixels = random_pixels(*size)
    height, width = (int(256 * side / min(size)) for side in size)
    top, left = round((height - 224) / 2), round((width - 224) / 2)
    resized = np.asarray(Image.fromarray(pixels).resize((width, height), Image.BILINEAR))
    expected = (resized[top : top + 224, left : left + 224] / 255 - MEAN) / STD
    got = tensor_of(anybatch.Image(pixels), "imagenet", "1,3,224,224", "float")
    np.testing.assert_allclose(got, expected.transpose(2, 0, 1), atol=1e-6)


@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(20, 31), (150, 40), (64, 200), (1, 1)])
def test_stretching_is_pillows(name, size):
    pixels = random_pixels(64, 90)
    expected = Image.fromarray(pixels).resize(size[::-1], Image.Resampling[name.upper()])
    got = tensor_of(anybatch.Image(pixels), {"size": size, "filter": name})
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("size", [(20, 31), (32, 45), (150, 40), (64, 200), (64, 90), (333, 417), (1, 1)])
def test_linear_stretching_is_opencvs(size):
    pixels = random_pixels(64, 90)
    got = tensor_of(anybatch.Image(pixels), {"size": size, "filter": "linear"})
    np.testing.assert_array_equal(got, cv2.resize(pixels, size[::-1]))


def test_yolo_centres_the_image_in_grey():
    pixels = random_pixels(90, 200)
    expected = np.full((64, 64, 3), 114.0)
    expected[17:46] = cv2.resize(pixels, (64, 29))
    got = tensor_of(anybatch.Image(pixels), "yolo", "1,3,64,64", "float")
    np.testing.assert_allclose(got.transpose(1, 2, 0) * 255, expected, atol=1e-4)


def test_yolox_puts_bgr_bytes_at_the_top_left():
    pixels = random_pixels(50, 22)
    expected = np.full((64, 64, 3), 114.0)
    expected[:, :28] = cv2.resize(pixels, (28, 64))[:, :, ::-1]
    np.testing.assert_array_equal(tensor_of(anybatch.Image(pixels), "yolox", "1,64,64,3", "float"), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("stretch", lambda x: x),
        ("bgr, mean=104,117,123", lambda x: x[..., ::-1] - [104, 117, 123]),
        ("mean=127 std=128", lambda x: (x - 127) / 128),
        ("Mean = [0.5, 0.5, 0.5]; Std = 0.25", lambda x: (x / 255 - 0.5) / 0.25),
        ("mean=0.5 scale=1", lambda x: x - 0.5),
        ("mean=0,0,0 std=1,1,1", lambda x: x / 255),
        ("mean=0 std=1 scale=1", lambda x: x),
        ("scale=1/255", lambda x: x / 255),
        ("bgr imagenet stretch", lambda x: ((x / 255 - MEAN) / STD)[..., ::-1]),
        ("imagenet stretch mean=127.5 std=127.5", lambda x: x / 127.5 - 1),
    ],
)
def test_settings_say_how_bytes_become_numbers(text, expected):
    pixels = random_pixels(6, 8)
    got = tensor_of(anybatch.Image(pixels), text, "1,6,8,3", "float")
    np.testing.assert_allclose(got, expected(pixels.astype(float)), atol=1e-5)


@pytest.mark.parametrize("shape", ["1,1,6,8", "1,6,8,1", "1,6,8"])
def test_an_input_with_one_channel_gets_grey(shape):
    pixels = random_pixels(6, 8)
    got = tensor_of(anybatch.Image(pixels[..., ::-1], "bgr"), "stretch", shape)
    np.testing.assert_array_equal(got.squeeze(), Image.fromarray(pixels).convert("L"))


def test_a_free_width_follows_the_aspect_ratio():
    assert tensor_of(anybatch.Image(random_pixels(20, 70)), "stretch", "1,3,48,W").shape == (3, 48, 168)


def test_a_view_with_gaps_between_its_rows_is_not_copied():
    frame = random_pixels(40, 50)
    image = anybatch.Image(frame[5:20, 10:30], "bgr")
    assert np.shares_memory(image.pixels, frame)
    np.testing.assert_array_equal(tensor_of(pickle.loads(pickle.dumps(image)), "rgb"), frame[5:20, 10:30, ::-1])
    np.testing.assert_array_equal(tensor_of(anybatch.Image(frame[::-1, ::2]), "rgb"), frame[::-1, ::2])


@pytest.mark.parametrize(
    ("text", "shape", "dtype", "cause"),
    [
        ("imagnet", "1,3,8,8", "float", "'imagnet' is neither"),
        ("mean=1,2", "1,3,8,8", "float", "one number or three"),
        ("mean=0,485 std=0", "1,3,8,8", "float", "a point for decimals"),
        ("std=0", "1,3,8,8", "float", "above 0"),
        ("rgb bgr", "1,3,8,8", "float", "color is given twice"),
        ("size=9", "1,3,8,8", "float", "size=9x9"),
        ("resize=4", "1,3,8,8", "float", "resize=4"),
        ("nhwc", "1,3,8,8", "float", "layout"),
        ("bgr", "1,1,8,8", "float", "one channel"),
        ("imagenet", "1,8,8,3", "uint8", "uint8"),
        ("imagenet", "1,5,8,8", "float", "1 or 3 channels"),
    ],
)
def test_settings_that_cannot_hold_are_refused(text, shape, dtype, cause):
    with pytest.raises(anybatch.Error, match=cause):
        tensor_of(anybatch.Image(random_pixels(8, 8)), text, shape, dtype)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_an_image_upright(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = tmp_path / f"turned.{suffix}"
    Image.fromarray(random_pixels(16, 24)).save(file, exif=exif)
    np.testing.assert_allclose(decoded(file), np.asarray(ImageOps.exif_transpose(Image.open(file)), int), atol=2)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("1", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "PNG"), ("P", "BMP"), ("RGB", "BMP"), ("CMYK", "JPEG")],
)
def test_modes_decode_as_in_pillow(tmp_path, mode, kind):
    file = tmp_path / "picture"
    Image.fromarray(random_pixels(17, 23)).convert(mode).save(file, kind)
    expected = Image.open(file).convert("L" if mode in ("1", "LA") else "RGB")
    np.testing.assert_allclose(decoded(file), np.asarray(expected, int), atol=2 if kind == "JPEG" else 0)


def test_all_the_odd_images_are_the_same_picture(shared):
    folder = shared / "data" / "odd-images"
    reference = Image.open(folder / "reference.png")
    files = sorted(folder.iterdir())
    assert len(files) >= 12
    for file in files:
        got = decoded(file)
        expected = np.asarray(reference.convert("L" if got.ndim == 2 else "RGB"), float)
        assert np.abs(got - expected).mean() < 6, file


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, kind):
    whole = io.BytesIO()
    Image.fromarray(random_pixels(64, 64)).save(whole, kind)
    file = tmp_path / "half"
    for length in (0, 12, 40, whole.tell() // 2):
        file.write_bytes(whole.getvalue()[:length])
        with pytest.raises(anybatch.Error, match="half"):
            anybatch.Image.read(file)


def test_an_image_past_the_limit_is_refused_by_its_header(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0))
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(anybatch.Error, match=r"60000 x 60000 pixels\n.*2\^28"):
        anybatch.Image.read(tmp_path / "huge.png")


@pytest.mark.parametrize(
    "pixels", [np.zeros((4, 4, 3)), np.zeros((3, 4, 4), np.uint8), np.zeros((0, 4), np.uint8), Image.new("P", (4, 4))]
)
def test_what_is_not_an_image_is_refused(pixels):
    with pytest.raises(anybatch.Error, match="image"):
        anybatch.Image(pixels)
