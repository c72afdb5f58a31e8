"""What a GPU engine takes from its file: tuning choices as data, and code only if it is asked to."""

import json
import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import parse_model, random_array, run_command

pytestmark = pytest.mark.usefixtures("in_folder_with_classifier")


def with_cache(folder):
    return os.environ | {"ANYBATCH_CACHE_DIR": folder}


def cached(folder, suffix):
    return {file.name for file in Path(folder).glob(f"*.{suffix}")}


def run(folder, *flags, engine="m.engine"):
    run_command("run", engine, "x.npy", "-o", "y.npy", *flags, env=with_cache(folder))
    return np.load("y.npy")


@pytest.fixture
def built(gpu):
    """Its layers are large enough for many tiles to be tried, of which most lose."""
    model = parse_model(
        """g (float[1,256,14,14] x) => (float[1,512,14,14] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, u) b = Relu(a) c = Conv(b, v) d = Relu(c) y = Conv(d, w)
        }""",
        u=random_array(256, 256, 3, 3, seed=1) / 48,
        v=random_array(1024, 256, 1, 1, seed=2) / 16,
        w=random_array(512, 1024, 1, 1, seed=3) / 32,
    )
    onnx.save(model, "m.onnx")
    np.save("x.npy", random_array(3, 256, 14, 14))
    run_command("build", "m.onnx", "--device", "cuda", "--precision", "fp16", env=with_cache("building"))
    return run("building")


def test_loading_compiles_just_the_kernels_that_won_and_tunes_nothing(built):
    np.testing.assert_array_equal(run("empty"), built)
    assert cached("building", "timing")
    assert not cached("empty", "timing")
    assert set() < cached("empty", "cubin") < cached("building", "cubin")


def test_a_trusted_file_needs_no_compiling(built):
    np.testing.assert_array_equal(run("empty", "--ignore-cached-kernels=false"), built)
    assert not cached("empty", "cubin")


@pytest.mark.parametrize("forged", [b"99999 1", b"-1 1", b"0 -5", b"winner"])
def test_a_tuning_choice_that_names_no_variant_is_made_again(built, forged):
    xxhash = pytest.importorskip("xxhash")
    file = bytearray(Path("m.engine").read_bytes())
    (start,) = struct.unpack_from("<Q", file, 32)
    manifest = json.loads(file[start:])
    for entry in manifest["cache"]["entries"]:
        offset, size = entry[0]
        if file[offset : offset + size].endswith(b".timing"):
            entry[1] = [start, len(forged)]
    file[start:] = forged + json.dumps(manifest).encode()
    struct.pack_into("<QQ", file, 24, len(file), start + len(forged))
    struct.pack_into("<Q", file, 16, xxhash.xxh3_64_intdigest(bytes(file[24:])))
    Path("forged.engine").write_bytes(file)
    np.testing.assert_array_equal(run("empty", engine="forged.engine"), built)
    assert cached("empty", "timing")


# A driver for CUDA 10, which no NVRTC that anybatch knows can serve.
DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { *version = 10020; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char* name, int size, int device) { name[0] = 'G'; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { *value = which == 75 ? 7 : 5; return 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { *context = context; return 0; }
"""


def test_auto_warns_and_takes_the_cpu_where_a_driver_has_no_nvrtc():
    subprocess.run(["cc", "-shared", "-o", "libcuda.so.1", "-x", "c", "-"], input=DRIVER, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(Path.cwd())}
    run_command("run", "m.onnx", "x.npy", "--device", "cpu", "-o", "expected.npy")
    run_command("build", "m.onnx", "--device", "cpu")
    for arguments in ["m.onnx"], ["m.engine"], ["m.onnx", "--precision", "fp16", "--calib", "x.npy"]:
        said = run_command("run", *arguments, "-o", "y.npy", "x.npy", env=environment).stderr
        assert said.count("warning: using the CPU") == 1
        assert "anybatch[cuda]" in said
        np.testing.assert_allclose(np.load("y.npy"), np.load("expected.npy"), atol=1e-2)
