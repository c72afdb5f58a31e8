"""Recurrent layers that are one kernel, at any length."""

import json

import numpy as np
import onnx
import pytest

import anybatch
from helpers import assert_batch_rule, ort_per_sample, parse_model, random_array, relative_error, run_command
from onnx_helpers import assert_matches_ort, one_node

CELLS = {"RNN": (1, {}), "GRU": (3, {"linear_before_reset": 1}), "LSTM": (4, {})}


def weights_of(op, ways, inputs, hidden):
    width = CELLS[op][0] * hidden
    matrices = [random_array(ways, width, size, seed=size) / np.float32(2 * size**0.5) for size in (inputs, hidden)]
    return *matrices, random_array(ways, 2 * width) / 4


def reader(hidden, steps="steps"):
    """A bidirectional LSTM with its batch first, as PyTorch exports it."""
    text = f"""g (float[batch,{steps},6] x) => (y, last) {{
        t = Transpose<perm = [1, 0, 2]>(x)
        all, h = LSTM<hidden_size = {hidden}, direction = "bidirectional">(t, w, r, b)
        y = Transpose<perm = [2, 0, 1, 3]>(all) last = Transpose<perm = [1, 0, 2]>(h)
    }}"""
    return parse_model(text, **dict(zip("wrb", weights_of("LSTM", 2, 6, hidden), strict=True)))


@pytest.mark.usefixtures("either_passes")
@pytest.mark.parametrize(
    ("op", "direction", "hidden", "steps"),
    [
        ("LSTM", "bidirectional", 256, 9),
        ("LSTM", "reverse", 37, 700),
        ("LSTM", "forward", 300, 520),
        ("GRU", "bidirectional", 100, 30),
        ("GRU", "forward", 5, 4),
        ("GRU", "reverse", 200, 6),
        ("RNN", "reverse", 70, 11),
    ],
)
def test_states_and_lengths(op, direction, hidden, steps, device):
    ways, states = 1 + (direction == "bidirectional"), 1 + (op == "LSTM")
    lengths = np.int32([steps, 1, steps // 2, 3, steps - 1])
    firsts = [random_array(ways, 5, hidden, seed=i) for i in range(states)]
    operands = random_array(steps, 5, 6), *weights_of(op, ways, 6, hidden), lengths, *firsts
    settings = {"hidden_size": hidden, "direction": direction, **CELLS[op][1]}
    assert_matches_ort(*one_node(op, *operands, varying=(0, 4, 5), outputs=1 + states, **settings), device)


@pytest.mark.parametrize("hidden", [24, 160])
def test_one_plan_serves_every_length(hidden, device):
    model = reader(hidden)
    engine = anybatch.build(model, device=device)
    samples = [random_array(steps, 6, seed=i) for i, steps in enumerate([7, 600, 2, 33, 7, 90])]
    together = engine.run({"x": samples})
    for i, sample in enumerate(samples):
        alone, expected = engine.run(sample[None]), ort_per_sample(model, sample[None])
        assert all(relative_error(alone[name], expected[name]) < 1e-5 for name in expected)
        np.testing.assert_array_equal(together["y"][i, : len(sample)], alone["y"][0])
        np.testing.assert_array_equal(together["last"][i], alone["last"][0])
    assert engine.report["plans_compiled"] == 1
    assert_batch_rule(engine, random_array(40, 12, 6), batches=(2, 13, 40))


def kinds_of_kernels(model, target, folder):
    onnx.save(model, folder / "m.onnx")
    flags = "--plan", "--json", "--precision", "fp16", "--target", target
    plan = json.loads(run_command("inspect", folder / "m.onnx", *flags).stdout)["plan"]
    return [line.split()[2] for line in plan.splitlines() if line.startswith("kernel")]


@pytest.mark.parametrize(("steps", "target"), [(80, "sm_90"), (5000, "sm_90"), ("steps", "sm_90"), (5000, "sm_89")])
def test_a_layer_is_a_few_kernels_on_a_gpu(steps, target, tmp_path):
    assert kinds_of_kernels(reader(256, steps), target, tmp_path) == ["map", "conv", "recurrence", "map", "map"]


def test_a_gpu_without_clusters_unrolls_a_short_layer_if_it_is_wide(tmp_path):
    assert "recurrence" in kinds_of_kernels(reader(128, 10), "sm_89", tmp_path)
    kinds = kinds_of_kernels(reader(256, 10), "sm_89", tmp_path)
    assert "recurrence" not in kinds
    assert len(kinds) < 40
