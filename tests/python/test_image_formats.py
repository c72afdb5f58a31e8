"""WebP, TIFF and GIF, 16 bits, and the places where an orientation may stand."""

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

LEVELS = np.random.default_rng(0).integers(0, 65536, (21, 34, 3), np.uint16)


def encoded(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def from_bytes(content):
        (tmp_path / "picture").write_bytes(content)
        return anybatch.Image.read(tmp_path / "picture")

    return from_bytes


def tensor_of(image, preprocess="stretch", shape="1,H,W,3", dtype="float", device="cpu"):
    model = parse_model(f"same ({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")
    return anybatch.build(model, device=device, preprocess=preprocess).run([image])["y"][0]


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def tiled_tiff(pixels, *, planar):
    """Big-endian RGB of 16 bits in tiles of 16 x 16, which neither Pillow nor OpenCV writes."""
    height, width, _ = pixels.shape
    padded = np.pad(pixels, [(0, -height % 16), (0, -width % 16), (0, 0)]).astype(">u2")
    planes = np.moveaxis(padded, 2, 0) if planar else [padded]
    corners = [(y, x) for y in range(0, height, 16) for x in range(0, width, 16)]
    tiles = [plane[y : y + 16, x : x + 16].tobytes() for plane in planes for y, x in corners]
    count, size = len(tiles), len(tiles[0])
    tables = np.array([*range(8, 8 + count * size, size), *[size] * count], ">u4").tobytes()
    at = 8 + count * size
    single = {256: width, 257: height, 258: 16, 262: 2, 277: 3, 284: 1 + planar, 322: 16, 323: 16}
    fields = [*((tag, 1, value) for tag, value in single.items()), (324, count, at), (325, count, at + 4 * count)]
    directory = struct.pack(">H", len(fields)) + b"".join(struct.pack(">HHII", t, 4, n, v) for t, n, v in fields)
    return b"MM\0*" + struct.pack(">I", at + len(tables)) + b"".join(tiles) + tables + directory + bytes(4)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("WEBP", "RGB", {}),
        ("WEBP", "RGBA", {"lossless": True, "exact": True}),
        ("WEBP", "RGB", {"lossless": True, "save_all": True}),
        ("GIF", "P", {}),
        ("GIF", "L", {"interlace": False}),
        ("GIF", "P", {"transparency": 3, "comment": "before the pixels", "loop": 0, "save_all": True}),
        *(("TIFF", mode, {}) for mode in ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"]),
        *(("TIFF", "RGB", {"compression": name, "strip_size": 600}) for name in ["tiff_lzw", "packbits", "jpeg"]),
        ("TIFF", "YCbCr", {"compression": "jpeg"}),
        ("TIFF", "1", {"compression": "group4"}),
        ("TIFF", "L", {"tiffinfo": {262: 0, 65000: "a tag that libtiff warns of"}}),
        ("TIFF", "RGB", {"big_tiff": True, "save_all": True}),
    ],
)
def test_the_first_frame_decodes_as_in_pillow(read, capfd, kind, mode, options):
    picture = Image.fromarray(np.dstack([random_pixels(19, 23), random_pixels(19, 23, seed=1)[..., 0]]))
    picture = picture.convert(mode) if "A" in mode else picture.convert("RGB").convert(mode)
    content = encoded(picture, kind, **options, append_images=[picture.rotate(90)] if "save_all" in options else [])
    got = read(content).pixels
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), int)
    lossy = mode == "CMYK" or options.get("compression") == "jpeg"
    np.testing.assert_allclose(np.broadcast_to(got, expected.shape), expected, atol=2 if lossy else 0)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", ["WEBP", "GIF", "TIFF"])
def test_a_file_that_is_cut_short_is_refused_quietly(read, capfd, kind):
    content = encoded(Image.fromarray(random_pixels(64, 64)), kind)
    for length in (12, 40, len(content) // 2, len(content) - 20):
        with pytest.raises(anybatch.Error, match="picture"):
            read(content[:length])
    assert capfd.readouterr().err == ""


def test_sizes_past_the_limit_are_refused_by_the_header(read):
    picture = Image.new("RGB", (123, 123))
    gif, tiff = (encoded(picture, kind).replace(b"\x7b\0", struct.pack("<H", 20000)) for kind in ("GIF", "TIFF"))
    webp = encoded(picture, "WEBP", save_all=True, append_images=[Image.new("RGB", (123, 123), "red")])
    for content in (gif, tiff, webp[:24] + (19999).to_bytes(3, "little") * 2 + webp[30:]):
        with pytest.raises(anybatch.Error, match="20000 x 20000 pixels"):
            read(content)


def test_a_tiff_of_floats_is_refused(read):
    with pytest.raises(anybatch.Error, match=r"(?s)floats.*\.npy"):
        read(encoded(Image.new("F", (4, 4)), "TIFF"))


@pytest.mark.parametrize(("kind", "mode"), [("WEBP", "RGB"), ("TIFF", "RGB"), ("TIFF", "P")])
def test_an_orientation_turns_each_format(read, kind, mode):
    picture = Image.fromarray(random_pixels(5, 8)).convert(mode)
    for orientation in range(1, 9):
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(picture, "PNG", exif=exif(orientation)))))
        got = read(encoded(picture, kind, exif=exif(orientation), lossless=True))
        np.testing.assert_array_equal(got.pixels, expected.convert("RGB"))


def test_the_first_orientation_counts_and_may_follow_the_pixels(read):
    pixels = random_pixels(8, 16)
    jpeg, png = (encoded(Image.fromarray(pixels), kind) for kind in ("JPEG", "PNG"))
    bodies = [b"http://ns.adobe.com/xap/1.0/\0", exif(6).tobytes(), exif(1).tobytes()]
    segments = b"".join(b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body for body in bodies)
    np.testing.assert_array_equal(read(jpeg[:2] + segments + jpeg[2:]).pixels, np.rot90(read(jpeg).pixels, -1))
    chunk = b"eXIf" + exif(6).tobytes()[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    np.testing.assert_array_equal(read(png[:-12] + chunk + png[-12:]).pixels, np.rot90(pixels, -1))
    np.testing.assert_array_equal(read(png[:-12]).pixels, pixels)


@pytest.mark.parametrize(
    "content",
    [
        cv2.imencode(".png", LEVELS[..., ::-1])[1].tobytes(),
        cv2.imencode(".tif", LEVELS[..., ::-1])[1].tobytes(),
        tiled_tiff(LEVELS, planar=False),
        tiled_tiff(LEVELS, planar=True),
    ],
    ids=["png", "tiff", "tiles", "planes"],
)
def test_sixteen_bits_reach_a_float_input(read, content, device):
    image = pickle.loads(pickle.dumps(read(content)))
    np.testing.assert_allclose(tensor_of(image, "scale=1/255", device=device), LEVELS / 65535, atol=2e-7)
    np.testing.assert_array_equal(tensor_of(image, dtype="uint8", device=device), np.round(LEVELS / 257))


def test_sixteen_bits_are_turned_upright(read):
    image = read(encoded(Image.fromarray(LEVELS[..., 0]), "PNG", exif=exif(6)))
    np.testing.assert_allclose(tensor_of(image, shape="1,1,H,W")[0], np.rot90(LEVELS[..., 0], -1) / 257, rtol=1e-6)


@pytest.mark.parametrize("size", [(8, 13), (50, 20)])
def test_sixteen_bits_are_resized_as_floats_are(size):
    grey = (LEVELS[..., 0] // 2 + 16384).astype(np.float32)  # With room for a bicubic overshoot.
    resized = {
        name: Image.fromarray(grey).resize(size[::-1], Image.Resampling[name]) for name in ["BILINEAR", "BICUBIC"]
    }
    for name, expected in (resized | {"linear": cv2.resize(grey, size[::-1])}).items():
        got = tensor_of(anybatch.Image(grey.astype(np.uint16)), {"size": size, "filter": name}, "1,H,W,1")
        np.testing.assert_allclose(got[..., 0] * 257, expected, atol=0.2)


@pytest.mark.parametrize(
    ("preprocess", "shape"), [("imagenet bgr", "1,3,16,16"), ("yolo", "1,24,24,3"), ("yolox grey", "1,3,24,24")]
)
def test_sixteen_bits_are_placed_and_normalised_as_bytes_are(preprocess, shape):
    pixels = random_pixels(21, 34)
    deep, plain = (tensor_of(anybatch.Image(x, "bgr"), preprocess, shape) for x in (pixels * np.uint16(257), pixels))
    np.testing.assert_allclose(deep, plain, atol=np.ptp(plain) / 100)
