"""`anybatch serve --model-repository`, on a folder as Triton's users have it."""

import numpy as np
import onnx
import pytest

from helpers import CLASSIFIER_SAMPLES, classifier, ort_per_sample, parse_model, run_command, write_photographs
from servers import Server, both_protocols, infer


def times(factor):
    return parse_model(
        "g (float[n,2] x) => (float[n,2] y, float[n,2] z) { y = Mul(x, k) z = Neg(x) }", k=np.float32(factor)
    )


VERSIONS = {f"{n}/model.onnx": times(n) for n in (1, 2, 10)} | {"011/model.onnx": times(11), "old/model.onnx": times(0)}
ROWS_MIX = parse_model("g (float[n,2] x) => (float[n,2] y) { y = Softmax<axis = 0>(x) }")
MODELS = {
    "latest": VERSIONS,
    "two": VERSIONS | {"config.pbtxt": "version_policy: { latest: { num_versions: 2 } }"},
    "all": VERSIONS | {"config.pbtxt": "version_policy { all {} }"},
    "specific": VERSIONS | {"config.pbtxt": "version_policy { specific { versions: [1, 3] } }"},
    "tuned": {
        "1/net.onnx/model.onnx": times(3),
        "config.pbtxt": """\ufeff# Saved on Windows.
            name: "tuned"  platform: "onnxruntime_onnx"  max_batch_size: 4  default_model_filename: "net.onnx"
            input [ { name: "x" data_type: TYPE_FP32 dims: [ 2 ] } ]
            output [ { name: "y" data_type: TYPE_FP32 dims: [ 2 ] } ]
            instance_group [ { count: 2, kind: KIND_CPU } ]
            dynamic_batching {
              preferred_batch_size: [ 2, 4 ]  max_queue_delay_microseconds: 150  preserve_ordering: true
              default_queue_policy { max_queue_size: 9 }
            }
            optimization { execution_accelerators { gpu_execution_accelerator : [ {
              name : "tensorrt"  parameters { key: "precision_mode" value: "FP16" }
            } ] } }
            model_warmup [ { name: "w" batch_size: 1 inputs { key: "x" value: { dims: [2] zero_data: true } } } ]
            parameters [ { key: "metadata" value: { string_value: "{'task': 'detect'}" } } ]
            """.replace("\n", "\r\n"),
    },
    "reshaped": {
        "1/model.onnx": classifier(),
        "labels.txt": "\ufeff" + "".join(f"class é {i}\r\n" for i in range(10)),
        "config.pbtxt": """max_batch_size: 0
            input { name: "images" format: FORMAT_NCHW dims: [3, 32, 32] reshape { shape: [1, 3, 32, 32] } }
            output { name: "logits" dims: 10 reshape { shape: [1, 10] } label_filename: "labels.txt" }
            parameters { key: "preprocess" value { string_value: "imagenet" } }""",
    },
    "rows": {"1/model.onnx": ROWS_MIX, "config.pbtxt": "max_batch_size: 8"},
}
BROKEN = {
    "ensemble": (
        {"config.pbtxt": 'ensemble_scheduling { step [ { model_name: "a" input_map { key: "x" value: "y" } } ] }'},
        "merge its steps",
    ),
    "plan": ({"1/model.plan": "ftrt", "config.pbtxt": 'platform: "tensorrt_plan"'}, "put the ONNX model"),
    "python": ({"1/model.py": "", "config.pbtxt": 'backend: "python"'}, "export the model to ONNX"),
    "stateful": (
        VERSIONS | {"config.pbtxt": 'sequence_batching { control_input [ { name: "S" control [ { kind: A } ] } ] }'},
        "let the client send the state",
    ),
    "garbled": (VERSIONS | {"config.pbtxt": "\nmax_batch_size: many"}, "config.pbtxt, line 2"),
    "misnamed": (VERSIONS | {"config.pbtxt": 'input { name: "u" }'}, "names 'u', which the model lacks"),
    "flat": ({"model.onnx": times(1)}, "NAME/1/model.onnx"),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for name, files in (MODELS | {name: files for name, (files, _) in BROKEN.items()}).items():
        for path, content in files.items():
            (root / name / path).parent.mkdir(parents=True, exist_ok=True)
            data = content.SerializeToString() if isinstance(content, onnx.ModelProto) else content.encode()
            (root / name / path).write_bytes(data)
    return root


@pytest.fixture(scope="module")
def server(repository):
    with Server("--model-repository", repository) as server:
        yield server


X = np.float32([[1, 2], [3, 5]])


def test_versions(server):
    for name, versions in {"latest": [10], "two": [2, 10], "all": [1, 2, 10], "specific": [1]}.items():
        assert server.json(f"/v2/models/{name}")["versions"] == list(map(str, versions))
        for version, factor in [("", versions[-1]), *((str(n), n) for n in versions)]:
            reply = infer(server.client("http"), name, {"x": X}, model_version=version)
            np.testing.assert_array_equal(reply.as_numpy("y"), factor * X)
    assert "model 'specific' is not served: version 3 has no model.onnx" in server.log


def test_what_is_honoured_and_what_is_ignored(server):
    config = server.client("grpc").get_model_config("tuned").config
    assert (config.max_batch_size, config.dynamic_batching.max_queue_delay_microseconds) == (4, 150)
    assert config.dynamic_batching.default_queue_policy.max_queue_size == 9
    assert config.parameters["metadata"].string_value == "{'task': 'detect'}"
    assert [output.name for output in config.output] == ["y"]
    reply = infer(server.client("http"), "tuned", {"x": np.tile(X, (9, 1))})
    np.testing.assert_array_equal(reply.as_numpy("y"), np.tile(3 * X, (9, 1)))
    assert reply.as_numpy("z") is None
    assert "has 'model_warmup', 'optimization', 'preferred_batch_size', 'preserve_ordering', which" in server.log


def test_a_max_batch_size_says_that_rows_are_samples(server):
    np.testing.assert_array_equal(infer(server.client("http"), "rows", {"x": X}).as_numpy("y"), np.ones((2, 2)))


@both_protocols
def test_reshape_labels_and_options(server, protocol, tmp_path):
    client, x = server.client(protocol), CLASSIFIER_SAMPLES[0]
    [expected] = ort_per_sample(classifier(), x[None])["logits"]
    np.testing.assert_allclose(infer(client, "reshaped", {"images": x}).as_numpy("logits"), expected, atol=1e-4)
    best = infer(client, "reshaped", {"images": x}, {"logits": {"class_count": 2}}).as_numpy("logits")
    assert [text.decode().split(":")[1:] for text in best] == [
        [f"{i}", f"class é {i}"] for i in np.argsort(-expected)[:2]
    ]
    image = np.array([write_photographs(tmp_path, 1)[0].read_bytes()], object)
    assert infer(client, "reshaped", {"images": image}).as_numpy("logits").shape == (10,)


@pytest.mark.parametrize("name", BROKEN)
def test_a_model_that_cannot_be_served_is_named_and_no_client_sees_a_path(server, repository, name):
    [line] = [line for line in server.log.splitlines() if f"model '{name}' is not served" in line]
    assert BROKEN[name][1] in line
    index = server.json("/v2/repository/index", b"")
    assert [model["state"] for model in index if model["name"] == name] == ["UNAVAILABLE"]
    status, reply = server.ask(f"/v2/models/{name}")
    assert status == 404
    assert repository.name not in f"{index} {reply}"


def test_a_repository_with_nothing_to_serve(repository):
    ports = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]
    assert (
        "no model to serve" in run_command("serve", "--model-repository", repository / "all", *ports, status=1).stderr
    )
