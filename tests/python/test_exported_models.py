"""Networks with random weights, exported at batch 1 by both of PyTorch's exporters, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import anybatch
from helpers import assert_batch_rule, ort_per_sample, ort_session, relative_error
from onnx_helpers import rows_of

pytestmark = pytest.mark.full

CLASSIFIERS = [
    "mobilenet_v2",
    "mobilenet_v3_large",
    "efficientnet_b0",
    "convnext_tiny",
    "shufflenet_v2_x1_0",
    "swin_t",
    "vit_b_16",
]
DETECTORS = {
    "fasterrcnn_resnet50_fpn": {"num_classes": 5, "min_size": 320, "max_size": 480, "rpn_post_nms_top_n_test": 300},
    "ssdlite320_mobilenet_v3_large": {},
}
both_exporters = pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def images(size):
    """Five pictures of coloured blocks under noise."""
    rng = np.random.default_rng(0)
    blocks = np.kron(rng.random((5, 3, size // 32, size // 32)), np.ones((32, 32)))
    return {"images": np.float32(0.8 * blocks + 0.2 * rng.random(blocks.shape))}


def vision_model(name, **settings):
    return pytest.importorskip("torchvision").models.get_model(name, weights=None, **settings)


def enliven(torch, module, samples):
    """Fresh networks hide faults: some weights begin at zero, and untrained batch norms let the signal fade."""

    def adopt_statistics(norm, arguments):
        x = arguments[0]
        norm.running_mean.copy_(x.mean((0, 2, 3)))
        norm.running_var.copy_(x.var((0, 2, 3), unbiased=False) + 0.1 * x.square().mean())

    norms = [part for part in module.modules() if getattr(part, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(adopt_statistics) for norm in norms]
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.abs().max() < 1e-4:
                parameter.normal_(std=0.05)
        module(*samples)
    for hook in hooks:
        hook.remove()


def export(torch, network, call, inputs, outputs, exporter, folder, **settings):
    """`call(network, *tensors)` gives a tuple of the `outputs`."""

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *tensors):
            return call(self.network, *tensors)

    module, samples = Wrapper().eval(), [torch.from_numpy(x) for x in inputs.values()]
    enliven(torch, module, samples)
    path = folder / "model.onnx"
    settings |= {"dynamo": True} if exporter == "dynamo" else {"dynamo": False, "opset_version": 17}
    try:
        first = tuple(x[:1].clone() for x in samples)
        torch.onnx.export(module, first, str(path), input_names=list(inputs), output_names=outputs, **settings)
        ort_session(path)
    except Exception as error:
        pytest.skip(f"does not export, or ONNX Runtime cannot load it: {error!r:.300}")
    print(f"{len(onnx.load(path, load_external_data=False).graph.node)} nodes")
    return path


def check_network(path, inputs, device):
    engine = anybatch.build(path, device=device, tune_batch=[1])
    got = engine.run(inputs)
    for name, expected in ort_per_sample(path, inputs).items():
        error, spread = relative_error(got[name], expected), relative_error(expected[1], expected[0])
        print(f"{name}: error {error:.1e}, where two samples differ by {spread:.1e}")
        assert error < 1e-4
        assert spread > 100 * error
    assert_batch_rule(engine, inputs, batches=(5,))


@both_exporters
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifier(torch, name, exporter, device, tmp_path):
    inputs = images(224)
    path = export(torch, vision_model(name), lambda net, x: (net(x),), inputs, ["logits"], exporter, tmp_path)
    check_network(path, inputs, device)


@both_exporters
def test_deeplab(torch, exporter, device, tmp_path):
    network, inputs = vision_model("deeplabv3_mobilenet_v3_large", weights_backbone=None), images(256)
    path = export(torch, network, lambda net, x: (net(x)["out"],), inputs, ["classes"], exporter, tmp_path)
    check_network(path, inputs, device)


@both_exporters
def test_detr(torch, exporter, device, tmp_path):
    def call(network, x):
        result = network(pixel_values=x)
        return result.logits, result.pred_boxes

    transformers, inputs = pytest.importorskip("transformers"), images(256)
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]))
    path = export(
        torch, transformers.DetrForObjectDetection(config), call, inputs, ["logits", "boxes"], exporter, tmp_path
    )
    check_network(path, inputs, device)


@both_exporters
def test_bert(torch, exporter, device, tmp_path):
    def call(network, tokens, mask):
        result = network(input_ids=tokens, attention_mask=mask)
        return result.last_hidden_state, result.pooler_output

    transformers = pytest.importorskip("transformers")
    # The first sample is padded too, or tracing would drop the mask.
    mask = np.int64(np.arange(128) < np.int64([[90], [128], [5], [64], [127]]))
    inputs = {"tokens": np.random.default_rng(0).integers(1000, 20000, (5, 128)), "mask": mask}
    path = export(
        torch, transformers.BertModel(transformers.BertConfig()), call, inputs, ["hidden", "pooled"], exporter, tmp_path
    )
    check_network(path, inputs, device)


def share_found(detections, among):
    """Of (boxes, scores, labels), the share that has a twin in the other set."""
    (boxes, scores, labels), (other_boxes, other_scores, other_labels) = detections, among
    twins = (labels[:, None] == other_labels) & (np.abs(scores[:, None] - other_scores) < 1e-3)
    return np.mean((twins & (np.abs(boxes[:, None] - other_boxes).max(-1) < 0.1)).any(1))


def check_detector(path, inputs, device):
    engine, session = anybatch.build(path, device=device, tune_batch=[1]), ort_session(path)
    outputs = engine.run(inputs)
    for i, got in enumerate(zip(*(rows_of(outputs, output.name) for output in session.get_outputs()), strict=True)):
        expected = session.run(None, {name: x[i : i + 1] for name, x in inputs.items()})
        shares = share_found(expected, got), share_found(got, expected)
        print(f"sample {i}: {len(got[0])} detections against {len(expected[0])}, shares in common {shares}")
        assert len(expected[0]) >= 10
        assert min(shares) >= 0.95  # Nearly tied scores may fall either way.
    assert_batch_rule(engine, inputs, batches=(2, 5))


@pytest.mark.parametrize("name", DETECTORS)
def test_detector(torch, name, device, tmp_path):
    names = ["boxes", "scores", "labels"]

    def call(network, x):
        first = network([x[i] for i in range(len(x))])[0]
        return tuple(first[output] for output in names)

    network, inputs = vision_model(name, weights_backbone=None, **DETECTORS[name]), images(320)
    free = {output: {0: "detections"} for output in names}
    check_detector(
        export(torch, network, call, inputs, names, "torchscript", tmp_path, dynamic_axes=free), inputs, device
    )
