"""Full disks, kills, forks, failed allocations and long use."""

import os
import resource
import shutil
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

import anybatch
from helpers import classifier, parse_model, random_array, run_command, run_script

pytestmark = pytest.mark.usefixtures("in_folder_with_classifier")


@pytest.mark.parametrize("killed", [False, True], ids=["disk full", "killed"])
def test_a_save_that_stops_half_way_leaves_the_old_engine(killed):
    run_command("build", "m.onnx", "--device", "cpu")
    old = Path("m.engine").read_bytes()

    def stop_half_way():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) // 2, len(old) // 2))

    command = ["build", "m.onnx", "--device", "cpu", "--precision", "fp16"]
    done = run_command(*command, status=-signal.SIGXFSZ if killed else 1, preexec_fn=stop_half_way)
    assert Path("m.engine").read_bytes() == old
    if not killed:
        assert "cannot write 'm.engine': File too large" in done.stderr
        assert not list(Path().glob(".*"))


def test_a_save_keeps_links_permissions_and_pipes():
    engine = anybatch.build("m.onnx", device="cpu")
    Path("private").touch(0o600)
    Path("latest").symlink_to("private")
    engine.save("latest")
    assert Path("latest").is_symlink()
    assert stat.S_IMODE(Path("private").stat().st_mode) == 0o600

    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        engine.save("pipe")
        assert pipe.read() == Path("private").read_bytes() != b""


def test_readers_never_see_half_of_a_save():
    engines = [anybatch.build(classifier(classes=classes), device="cpu") for classes in (10, 20_000)]
    engines[0].save("m.engine")

    def save_or_load(turn):
        if turn % 2:
            return engines[turn // 2 % 2].save("m.engine")
        return anybatch.load("m.engine", device="cpu").outputs[0].shape[1]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_or_load, range(60))) <= {None, 10, 20_000}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("int cuInit(unsigned flags) { return 0; }", "too old"),
        (
            "int cuInit(unsigned flags) { return 100; } int cuGetErrorString(int code, char** text) { return 1; }",
            "nvidia-smi",
        ),
    ],
)
def test_a_driver_that_cannot_serve_is_explained(source, cause):
    subprocess.run(["cc", "-shared", "-o", "libcuda.so.1", "-x", "c", "-"], input=source, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(Path.cwd())}
    assert cause in run_command("build", "m.onnx", "--device", "cuda", status=1, env=environment).stderr
    assert "using cpu" in run_command("build", "m.onnx", env=environment).stderr


def test_a_cpu_engine_works_after_a_fork():
    run_script("""
        import multiprocessing
        engine = anybatch.build('m.onnx', device='cpu')
        expected = engine.run(x)['logits']

        def in_child(first):
            fresh = anybatch.build('m.onnx', device='cpu')
            return engine.run(x[first:])['logits'], fresh.run(x[first:])['logits']

        with multiprocessing.get_context('fork').Pool(3) as pool:
            for first, results in enumerate(pool.map(in_child, range(6))):
                assert all(np.array_equal(result, expected[first:]) for result in results)
        assert np.array_equal(engine.run(x)['logits'], expected)
    """)


def test_a_cpu_engine_works_after_a_failed_allocation():
    text = "g (float[1,3,32,32] x) => (float[1,4096,32,32] y) { wide = Conv(x, w) y = Softmax<axis = 1>(wide) }"
    onnx.save(parse_model(text, w=random_array(4096, 3, 1, 1)), "m.onnx")
    run_script("""
        engine = anybatch.build('m.onnx', device='cpu', threads=2)
        expected = anybatch.build('m.onnx', device='cpu', threads=2).run(x[:2])['y']
        outcomes = set()
        for spare in range(0, 160 << 20, 8 << 20):  # So that one allocation after another is the one that fails.
            used = int(open('/proc/self/statm').read().split()[5]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_DATA, (used + spare, -1))
            try:
                engine.run(x[:2])
                outcomes.add('ran')
            except anybatch.Error as error:
                outcomes.add(error.kind)
            except MemoryError:
                outcomes.add('out_of_memory')
            resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))
        assert outcomes == {'ran', 'out_of_memory'}, outcomes
        assert np.array_equal(engine.run(x[:2])['y'], expected)
    """)


def test_100_000_runs_leave_the_heap_as_it_was():
    text = "g (float[1,4] x, int64[1] i) => (float[1,1] y) { t = MatMul(x, w) y = Gather<axis = 1>(t, i) }"
    onnx.save(parse_model(text, w=random_array(4, 4)), "m.onnx")
    run_script("""
        engine = anybatch.build('m.onnx', device='cpu')

        def resident_after(runs):
            for run in range(runs):
                batch, bad = 1 + run % 9, run % 100 == 0
                try:
                    engine.run({'x': x[:batch, 0, 0, :4], 'i': np.full(batch, 7 if bad else 2)})
                    assert not bad
                except anybatch.Error:
                    assert bad
            return int(open('/proc/self/statm').read().split()[1]) * resource.getpagesize()

        before = resident_after(5_000)
        growth = resident_after(100_000) - before
        assert growth < 800_000, growth  # A quarter of what one smallest allocation a run would take.
    """)
