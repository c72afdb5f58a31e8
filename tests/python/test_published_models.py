"""Models as their publishers exported them, against ONNX Runtime."""

import numpy as np
import pytest

import anybatch
from helpers import ort_per_sample, relative_error


@pytest.mark.full
def test_minilm_at_several_lengths(device):
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    engine = anybatch.build(path, device=device)
    for length in (3, 17, 128):
        tokens = np.random.default_rng(length).integers(1000, 20000, (5, length))
        mask = np.int64(np.arange(length) <= np.linspace(1, length, 5)[:, None])
        inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
        got = engine.run(inputs)["last_hidden_state"]
        assert relative_error(got, ort_per_sample(path, inputs)["last_hidden_state"]) < 1e-4
        alone = engine.run({name: x[3:4] for name, x in inputs.items()})["last_hidden_state"]
        assert alone.tobytes() == got[3].tobytes()
