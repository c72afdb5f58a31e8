"""Damaged caches, missing tools, failed allocations, forks and load, on a GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import anybatch
from helpers import CLASSIFIER_SAMPLES as X
from helpers import parse_model, random_array, run_command, run_script

pytestmark = pytest.mark.usefixtures("gpu", "in_folder_with_classifier")


@pytest.fixture
def torch():
    """To take and to measure the GPU's memory."""
    return pytest.importorskip("torch")


def test_processes_share_a_kernel_cache_and_it_heals():
    def run(name):
        environment = os.environ | {"ANYBATCH_CACHE_DIR": "cache"}
        run_command("run", "m.onnx", "x.npy", "--device", "cuda", "--precision", "fp16", "-o", name, env=environment)
        return np.load(name).tobytes()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, ["a.npy", "b.npy"])
    sizes = {file: file.stat().st_size for file in Path("cache").rglob("*") if file.is_file()}
    assert sizes
    for i, file in enumerate(sizes):
        content = file.read_bytes()
        file.write_bytes([b"", content[: len(content) // 2], content[:-9] + bytes(9)][i % 3])
    assert run("c.npy") == first == second
    assert all(file.stat().st_size == size for file, size in sizes.items() if file.suffix == ".cubin")


def test_an_engine_says_why_it_cannot_run_after_a_fork():
    run_script("""
        engine = anybatch.build('m.onnx', device='cuda')
        expected = engine.run(x)['logits']
        if os.fork() == 0:
            try:
                engine.run(x)
            except anybatch.Error as error:
                os._exit(0 if 'spawn' in str(error) else 1)
            os._exit(1)
        assert os.wait()[1] == 0
        assert np.array_equal(engine.run(x)['logits'], expected)
    """)


def test_eight_threads_get_the_bits_of_one():
    engine = anybatch.build("m.onnx", device="cuda", precision="fp16")
    expected = np.concatenate([engine.run(X[i : i + 1])["logits"] for i in range(len(X))])

    def agrees(seed):
        picks = np.random.default_rng(seed).permutation(len(X))[: 1 + seed % len(X)]
        return np.array_equal(engine.run(X[picks])["logits"], expected[picks])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(800)))


def test_100_000_tiny_samples():
    x, weights = random_array(100_000, 8), random_array(8, 8, seed=1)
    model = parse_model("g (float[1,8] x) => (float[1,8] y) { t = MatMul(x, w) y = Softmax(t) }", w=weights)
    powers = np.exp(np.float64(x) @ weights)
    got = anybatch.build(model, device="cuda").run(x)["y"]
    np.testing.assert_allclose(got, powers / powers.sum(1, keepdims=True), atol=1e-5)


@pytest.mark.full
def test_a_tensor_of_more_than_2_to_the_31_elements(torch):
    declared = "int8[1,33000,65536]"
    engine = anybatch.build(parse_model(f"g ({declared} x) => ({declared} y) {{ y = Neg(x) }}"), device="cuda")
    x = torch.randint(-127, 128, (2, 33000, 65536), dtype=torch.int8, device="cuda")
    assert torch.equal(torch.from_dlpack(engine.run(x)["y"]), -x)


@pytest.mark.full
def test_a_batch_runs_in_parts_when_memory_runs_short(torch):
    """Needs the GPU to itself."""
    text = "g (float[1,3,32,32] x) => (float[1,8,32,32] y) { wide = Conv(x, up) t = Relu(wide) y = Conv(t, down) }"
    model = parse_model(text, up=random_array(16384, 3, 1, 1), down=random_array(8, 16384, 1, 1))  # 64 MiB a sample.
    expected = anybatch.build(model, device="cuda", tune_batch=[]).run(X)["y"]
    engine = anybatch.build(model, device="cuda", tune_batch=[])

    def run_with_only(free_bytes):
        torch.cuda.empty_cache()
        _taken = torch.empty(torch.cuda.mem_get_info()[0] - free_bytes, dtype=torch.uint8, device="cuda")
        return engine.run(X)["y"]

    with pytest.raises(anybatch.Error, match=r"one sample needs \d+ bytes of GPU memory, but \d+ are free"):
        run_with_only(32 << 20)
    np.testing.assert_array_equal(run_with_only(300 << 20), expected)
    torch.cuda.empty_cache()


@pytest.mark.full
def test_100_000_runs_leak_nothing(torch):
    """Needs the GPU to itself."""
    engine, on_gpu = anybatch.build("m.onnx", device="cuda", precision="fp16"), torch.tensor(X).cuda()

    def used_after(runs):
        for run in range(runs):
            engine.run((X if run % 2 else on_gpu)[: 1 + run % 9])
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return np.array([resident, -torch.cuda.mem_get_info()[0]])

    before = used_after(5_000)
    on_host, on_device = used_after(100_000) - before
    assert on_host < 1_600_000  # Half of what one smallest allocation a run would take.
    assert on_device == 0
