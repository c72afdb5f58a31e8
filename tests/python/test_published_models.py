"""Models as their publishers exported them, against ONNX Runtime."""

import numpy as np
import pytest

import anybatch
from helpers import assert_batch_rule, ort_per_sample, ort_session, random_array, relative_error


def padded_texts(length):
    tokens = np.random.default_rng(length).integers(1000, 20000, (5, length))
    mask = np.int64(np.arange(length) <= np.linspace(1, length, 5)[:, None])
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}


@pytest.mark.full
def test_minilm_at_several_lengths(device):
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    engine = anybatch.build(path, device=device)
    for length in (3, 17, 128):
        inputs = padded_texts(length)
        got = engine.run(inputs)["last_hidden_state"]
        assert relative_error(got, ort_per_sample(path, inputs)["last_hidden_state"]) < 1e-4
        alone = engine.run({name: x[3:4] for name, x in inputs.items()})["last_hidden_state"]
        assert alone.tobytes() == got[3].tobytes()


@pytest.fixture
def tools():
    pytest.importorskip("torch")
    return pytest.importorskip("exporters.runtime_tools")


@pytest.mark.full
@pytest.mark.parametrize("tool", ["optimised_minilm", "minilm_in_4_bits"])
def test_minilm_after_the_tools_of_onnx_runtime(tools, tool, device, tmp_path):
    path = tmp_path / "model.onnx"
    getattr(tools, tool)(path)
    engine = anybatch.build(path, device=device)
    for length in (17, 60):
        inputs = padded_texts(length)
        got = engine.run(inputs)["last_hidden_state"]
        assert relative_error(got, ort_per_sample(path, inputs)["last_hidden_state"]) < 1e-4
        assert_batch_rule(engine, inputs, batches=(2, 7))


@pytest.mark.full
def test_smollm_in_4_bits_writes_what_onnx_runtime_does(tools, device, tmp_path):
    pytest.importorskip("onnxruntime_genai")
    tools.smollm_in_4_bits(tmp_path)
    engine, session = anybatch.build(tmp_path / "model.onnx", device=device), ort_session(tmp_path / "model.onnx")
    names = [output.name for output in session.get_outputs()]
    prompts = np.int64([[504, 3575, 282, 4649, 314], [6403, 1980, 253, 655, 28], [57, 736, 702, 288, 699]])

    def greedy_tokens(run, tokens):
        caches = {name: np.zeros((len(tokens), 3, 0, 64), np.float32) for name in names[1:]}
        written = []
        for length in range(5, 5 + 32):
            past = {name.replace("present", "past_key_values"): cache for name, cache in caches.items()}
            caches = run({"input_ids": tokens, "attention_mask": np.ones((len(tokens), length), np.int64)} | past)
            written.append(caches.pop("logits")[:, -1])
            tokens = written[-1].argmax(-1, keepdims=True)
        return np.stack(written, 1)

    logits = greedy_tokens(engine.run, prompts)
    for i, row in enumerate(logits):
        expected = greedy_tokens(lambda x: dict(zip(names, session.run(None, x), strict=True)), prompts[i : i + 1])[0]
        np.testing.assert_array_equal(row.argmax(-1), expected.argmax(-1))
        assert relative_error(row, expected) < 1e-4
    assert greedy_tokens(engine.run, prompts[1:2]).tobytes() == logits[1].tobytes()


@pytest.mark.full
def test_nfnet_standardises_its_weights(device, tmp_path):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    torch.manual_seed(0)
    network = timm.create_model("nfnet_l0").eval()
    for name, gain in network.named_parameters():
        if name.endswith("conv3.gain"):
            gain.data.fill_(0.5)  # They start at zero, which would leave every block out.
    x = random_array(3, 3, 224, 224) + random_array(3, 3, 1, 1)
    torch.onnx.export(network, (torch.from_numpy(x[:1]),), tmp_path / "m.onnx", dynamo=False, output_names=["y"])
    engine = anybatch.build(tmp_path / "m.onnx", device=device)
    assert relative_error(engine.run(x)["y"], ort_per_sample(tmp_path / "m.onnx", x)["y"]) < 1e-4
    assert_batch_rule(engine, x, batches=(5,))


@pytest.mark.full
def test_a_piper_voice(device):
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = np.random.default_rng(0).integers(14, 60, (3, 21))
    texts = {"input": phonemes, "input_lengths": np.full(3, 21)}
    quiet, noisy = (texts | {"scales": np.float32(scales)} for scales in ([0, 1, 0], [0.667, 1, 0.8]))
    engine, session = anybatch.build(path, device=device), ort_session(path)
    outputs = engine.run(quiet)
    for i, length in enumerate(outputs["output.shape"][:, -1]):
        (expected,) = session.run(None, quiet | {name: x[i : i + 1] for name, x in texts.items()})
        assert length == expected.shape[-1]
        assert relative_error(outputs["output"][i, ..., :length], expected[0]) < 1e-3
    assert_batch_rule(engine, noisy, batches=(4,))
    speech = engine.run(noisy)["output"].tobytes()
    assert speech == anybatch.build(path, device=device).run(noisy)["output"].tobytes()
    assert speech != anybatch.build(path, device=device, seed=1).run(noisy)["output"].tobytes()
