"""`anybatch serve`, through Triton's own clients and plain HTTP."""

import ast
import gzip
import json
import queue
import urllib.parse

import grpc
import numpy as np
import onnx
import pytest
import tritonclient.grpc
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

import anybatch
from helpers import CLASSIFIER_SAMPLES, LOOKUP, TABLE, classifier, parse_model, run_command, tokens, write_photographs
from servers import Server, both_protocols, infer, json_tensor

ODD_NAME = 'a "b"\\ é\n%41?'
# The protocol's name, NumPy's, ONNX's, and the field of gRPC's `contents`.
TYPES = [
    ("BOOL", "bool", "bool", "bool"),
    ("UINT8", "uint8", "uint8", "uint"),
    ("INT8", "int8", "int8", "int"),
    ("UINT16", "uint16", "uint16", "uint"),
    ("INT16", "int16", "int16", "int"),
    ("UINT32", "uint32", "uint32", "uint"),
    ("INT32", "int32", "int32", "int"),
    ("UINT64", "uint64", "uint64", "uint64"),
    ("INT64", "int64", "int64", "int64"),
    ("FP16", "float16", "float16", None),
    ("FP32", "float32", "float", "fp32"),
    ("FP64", "float64", "double", "fp64"),
]


def extremes(dtype):
    if dtype == "bool":
        return np.array([[True, False, False, True, True, False]])
    if dtype.startswith("float"):
        return np.array([[np.finfo(dtype).max, np.finfo(dtype).tiny, -0.0, 0.1, -np.inf, np.nan]], dtype)
    return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 2, 100]], dtype)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    anybatch.build(classifier(), device="cpu", preprocess="imagenet").save(folder / "net.engine")
    for name in ("lookup", ODD_NAME):
        onnx.save(LOOKUP, folder / f"{name}.onnx")
    found = parse_model("g (float[1,4] x) => (int64[2,found] at) { at = NonZero(x) }")
    onnx.helper.set_model_props(found, {"names": "{0: 'café'}", "nms": "true"})
    onnx.save(found, folder / "found.onnx")
    inputs, outputs = (", ".join(f"{kind}[1,6] {side}{name}" for name, _, kind, _ in TYPES) for side in "xy")
    nodes = " ".join(f"y{name} = Identity(x{name})" for name, *_ in TYPES)
    onnx.save(parse_model(f"g ({inputs}) => ({outputs}) {{ {nodes} }}"), folder / "echo.onnx")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(*folder.iterdir(), "--device", "cpu") as server:
        yield server


@pytest.fixture(scope="module")
def net(folder):
    return anybatch.load(folder / "net.engine", device="cpu")


def as_json(protocol):
    return {"as_json": True} if protocol == "grpc" else {}


@both_protocols
def test_health_metadata_and_configuration(server, protocol):
    client, options = server.client(protocol), as_json(protocol)
    assert [client.is_server_live(), client.is_server_ready(), client.is_model_ready("net", "1")] == [True] * 3
    assert [client.is_model_ready("nets"), client.is_model_ready("net", "2")] == [False] * 2
    assert client.get_server_metadata(**options)["version"] == anybatch.__version__

    def tensors(listed, kind, sizes):
        return [(each["name"], each[kind], [int(size) for size in each[sizes]]) for each in listed]

    metadata = client.get_model_metadata("net", **options)
    assert tensors(metadata["inputs"] + metadata["outputs"], "datatype", "shape") == [
        ("images", "FP32", [-1, 3, 32, 32]),
        ("logits", "FP32", [-1, 10]),
    ]
    config = client.get_model_config("lookup", **options)
    config = config.get("config", config)
    assert config["max_batch_size"] > 1000
    assert tensors(config["input"] + config["output"], "data_type", "dims") == [
        ("ids", "TYPE_INT64", [-1]),
        ("rows", "TYPE_FP32", [-1, 8]),
        ("mean", "TYPE_FP32", [8]),
    ]
    index = client.get_model_repository_index(**options)
    states = {model["name"]: model["state"] for model in (index["models"] if options else index)}
    assert states == dict.fromkeys(["net", "lookup", "found", "echo", ODD_NAME], "READY")
    for change in (client.load_model, client.unload_model):
        with pytest.raises(InferenceServerException, match="no request may load or unload"):
            change("net")


def test_the_model_s_metadata_is_a_python_literal(server):
    literal = server.json("/v2/models/found/config")["parameters"]["metadata"]["string_value"]
    assert ast.literal_eval(literal) == {"names": "{0: 'café'}", "nms": "true"}


@both_protocols
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_a_reply_has_the_bits_of_run(server, net, protocol, compression):
    options = {"compression_algorithm" if protocol == "grpc" else "request_compression_algorithm": compression}
    x = np.tile(CLASSIFIER_SAMPLES, (1 if compression else 50, 1, 1, 1))  # 24 MB is more than HTTP/2's window.
    reply = infer(server.client(protocol), "net", {"images": x}, request_id="é 7", **options)
    np.testing.assert_array_equal(reply.as_numpy("logits"), net.run(x)["logits"])
    assert reply.get_response(**as_json(protocol))["id"] == "é 7"


@both_protocols
def test_each_type_crosses_unchanged_as_bytes(server, protocol):
    reply = infer(server.client(protocol), "echo", {f"x{name}": extremes(dtype) for name, dtype, *_ in TYPES})
    for name, dtype, *_ in TYPES:
        assert reply.as_numpy(f"y{name}").tobytes() == extremes(dtype).tobytes()


def test_each_type_crosses_unchanged_as_json(server):
    inputs = [json_tensor(f"x{name}", extremes(dtype), name) for name, dtype, *_ in TYPES]
    inputs[1]["data"] = [inputs[1]["data"]]
    text = "\ufeff" + json.dumps({"inputs": inputs, "id": 'NaN \\" [' * 99}, indent=2).replace("\n", "\r\n")
    reply = server.json("/v2/models/echo/versions/1/infer", text.encode())
    assert reply["id"] == 'NaN \\" [' * 99
    for output, (name, dtype, *_) in zip(reply["outputs"], TYPES, strict=True):
        assert (output["datatype"], output["shape"]) == (name, [1, 6])
        assert np.array(output["data"], dtype).tobytes() == extremes(dtype).tobytes()


def test_typed_contents_over_grpc(server):
    request = service_pb2.ModelInferRequest(model_name="lookup")
    request.inputs.add(name="ids", datatype="INT64", shape=[1, 3]).contents.int64_contents.extend([49, 0, -2])
    with grpc.insecure_channel(server.grpc) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert stub.ModelInfer(request).raw_output_contents[0] == TABLE[[49, 0, -2]].tobytes()
        request = service_pb2.ModelInferRequest(model_name="echo")
        for name, dtype, _, field in TYPES:
            contents = request.inputs.add(name=f"x{name}", datatype=name, shape=[1, 6]).contents
            getattr(contents, f"{field or 'fp32'}_contents").extend(extremes(dtype)[0].tolist())
        with pytest.raises(grpc.RpcError, match="input 'xFP16': 16-bit floats have no field"):
            stub.ModelInfer(request)
        request.inputs[1].contents.uint_contents[0] = 256
        with pytest.raises(grpc.RpcError, match="256 is no value of UINT8"):
            stub.ModelInfer(request)


@both_protocols
def test_outputs_by_name_and_the_shapes_of_padded_ones(server, protocol):
    client = server.client(protocol)
    reply = infer(client, "lookup", {"ids": tokens(1)}, {"mean": {}})
    assert reply.as_numpy("rows") is None
    np.testing.assert_allclose(reply.as_numpy("mean"), TABLE[tokens(1)].mean(1), atol=1e-6)
    reply = infer(client, "found", {"x": np.float32([[0, 1, 0, 1], [0, 0, 1, 0]])}, {"at": {}})
    assert reply.as_numpy("at").tolist() == [[[0, 0], [1, 3]], [[0, 0], [2, 0]]]
    assert reply.as_numpy("at.shape").tolist() == [[2, 2], [2, 1]]


@both_protocols
def test_encoded_images_and_classification(server, net, protocol, tmp_path):
    files = write_photographs(tmp_path, 5)
    images = np.array([file.read_bytes() for file in files], object)
    client, logits = server.client(protocol), net.run(files)["logits"]
    np.testing.assert_array_equal(infer(client, "net", {"images": images}).as_numpy("logits"), logits)
    best = infer(client, "net", {"images": images[:, None]}, {"logits": {"class_count": 3}}).as_numpy("logits")
    assert best.tolist() == [[f"{row[i]:f}:{i}".encode() for i in np.argsort(-row)[:3]] for row in logits]
    images[3] = str(files[3]).encode()
    with pytest.raises(InferenceServerException, match="image 3: its content is not JPEG"):
        infer(client, "net", {"images": images})


def test_a_bare_body_is_one_sample_or_one_image(server, net, tmp_path):
    [file] = write_photographs(tmp_path, 1)
    for model, body, expected in [
        ("net", CLASSIFIER_SAMPLES[0].tobytes(), net.run(CLASSIFIER_SAMPLES[:1])["logits"]),
        ("net", file.read_bytes(), net.run(file)["logits"]),
        ("lookup", tokens(3).tobytes(), TABLE[tokens(3)]),
    ]:
        status, reply = server.ask(f"/v2/models/{model}/infer", body, {"Inference-Header-Content-Length": 0})
        assert status == 200
        assert expected.tobytes() in reply


def test_a_stream_answers_in_order_and_outlives_a_bad_request(server):
    client, replies = server.client("grpc"), queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result))
    for i in range(600):
        ids = tokens(i) + (50 if i == 7 else 0)
        given = tritonclient.grpc.InferInput("ids", ids.shape, "INT64").set_data_from_numpy(ids)
        client.async_stream_infer("lookup", [given])
    client.stop_stream()
    for i in range(600):
        reply = replies.get(timeout=60)
        assert "out of range" in str(reply) if i == 7 else np.array_equal(reply.as_numpy("rows"), TABLE[tokens(i)])


def test_statistics_and_metrics_under_a_name_that_stays_text(server):
    path = "/v2/models/" + urllib.parse.quote(ODD_NAME)
    for ids in (tokens(0, 3), tokens(1, 2)):
        assert server.json(f"{path}/infer", {"inputs": [json_tensor("ids", ids, "INT64")]})["model_name"] == ODD_NAME
    assert server.ask(f"{path}/infer", {"inputs": []})[0] == 400
    [stats] = server.json(f"{path}/stats")["model_stats"]
    assert (stats["name"], stats["inference_count"], stats["execution_count"]) == (ODD_NAME, 5, 2)
    times = stats["inference_stats"]
    assert (times["success"]["count"], times["fail"]["count"]) == (2, 1)
    parts = [times[name]["ns"] for name in ("queue", "compute_input", "compute_infer", "compute_output")]
    assert sum(parts) == times["success"]["ns"]
    [over_grpc] = server.client("grpc").get_inference_statistics(ODD_NAME).model_stats
    assert (over_grpc.inference_count, over_grpc.inference_stats.queue.ns) == (5, times["queue"]["ns"])

    text = server.ask("/metrics", address=server.metrics)[1].decode()
    values = {
        (family.name.removeprefix("nv_inference_"), sample.labels.get("reason")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels["model"] == ODD_NAME
    }
    assert [values[name, None] for name in ("request_success", "count", "exec_count")] == [2, 5, 2]
    assert (values["request_failure", "OTHER"], values["pending_request_count", None]) == (1, 0)
    assert all(line.startswith("note: model ") for line in server.log.splitlines())


def ids(**changes):
    return {"inputs": [json_tensor("ids", np.array([[1, 2]]), "INT64") | changes]}


def binary(size, sent, **changes):
    head = json.dumps(ids(data=None, parameters={"binary_data_size": size}, **changes)).encode()
    return head + bytes(sent), {"Inference-Header-Content-Length": len(head)}


REFUSALS = [
    (b"{", {}, 400, "the body is not JSON"),
    (b"", {}, 400, "the body is not JSON"),
    (b"[1]", {}, 400, "expected an object"),
    (b"[" * 1000, {}, 400, "nested over 48 deep"),
    ({}, {}, 400, "'inputs' is missing"),
    ({"inputs": 3}, {}, 400, "'inputs' must be a JSON array"),
    ({"inputs": ids()["inputs"] * 2}, {}, 400, "given twice"),
    (ids(name="idz"), {}, 400, "no input 'idz'; hint: its inputs are 'ids'"),
    (ids(datatype="INT32"), {}, 400, "got int32, but the model takes int64"),
    (ids(datatype="int64"), {}, 400, "no datatype 'int64'"),
    (ids(shape=[1, 3]), {}, 400, "it has 2 values, but its shape [1, 3] needs 3"),
    (ids(shape=[-1, 2]), {}, 400, "negative size"),
    (ids(shape=[2**32, 2**32]), {}, 400, "larger than a request can fill"),
    (ids(shape=[2**30, 0], data=[]), {}, 400, "larger than a request can fill"),
    (ids(shape=[1] * 33), {}, 400, "over 32 axes"),
    (ids(data=[1, 2.5]), {}, 400, "2.5 is no value of INT64"),
    (ids(data=[1, 2**63]), {}, 400, "is no value of INT64"),
    (ids(data=[1, None]), {}, 400, "a JSON null is no value"),
    (ids(data=[1, 50]), {}, 400, "out of range"),
    (ids(parameters={"shared_memory_region": "r"}), {}, 400, "no shared memory"),
    (ids() | {"outputs": [{"name": "sum"}]}, {}, 400, "no output 'sum'; hint: its outputs are 'rows', 'mean'"),
    (*binary(16, 15), 400, "15 bytes are left"),
    (*binary(16, 17), 400, "belong to no input"),
    (*binary(8, 8), 400, "it has 8 bytes, but INT64 of the shape [1, 2] needs 16"),
    (*binary(8, 8, datatype="BYTES"), 400, "the model has no preprocess"),
    (*binary(7, 7, datatype="BYTES"), 400, "cut short"),
    (*binary(8, 8, datatype="BYTES", shape=[257]), 413, "over 256 elements"),
    (ids(), {"Inference-Header-Content-Length": 999}, 400, "but the body has"),
    (ids(), {"Content-Encoding": "br"}, 415, "use gzip"),
    (gzip.compress(b"{}")[:-3], {"Content-Encoding": "gzip"}, 400, "damaged or cut short"),
    (gzip.compress(bytes(1 << 20)) * 129, {"Content-Encoding": "gzip"}, 413, "larger than 128 MiB"),
    (b"{}", {"Content-Length": 2**40}, 413, "larger than 128 MiB"),
    (b"{}", {"Padding": "x" * 20000}, 431, "larger than 16 KiB"),
]


@pytest.mark.parametrize(("body", "headers", "status", "text"), REFUSALS, ids=[case[3] for case in REFUSALS])
def test_a_client_s_fault_is_named(server, body, headers, status, text):
    got, reply = server.ask("/v2/models/lookup/infer", body, headers)
    assert got == status
    assert text in json.loads(reply)["error"]


def test_an_image_is_refused_by_the_size_that_it_claims(server):
    side = (16000).to_bytes(2, "little")
    gif = b"GIF89a" + side + side + bytes(20)
    status, reply = server.ask("/v2/models/net/infer", gif, {"Inference-Header-Content-Length": 0})
    assert status == 413
    assert b"smaller images" in reply


def test_unknown_routes_models_and_methods(server):
    for path, status in {"/": 404, "/v2/models/x": 404, "/v2/models/net/versions/01": 404, "/metrics": 404}.items():
        assert server.ask(path)[0] == status
    assert server.ask("/v2/models/net/infer")[0] == 405
    assert server.ask("/v2", method="HEAD") == (405, b"")
    client = server.client("grpc")
    for call, status in [
        (lambda: infer(client, "é", {"ids": tokens(0)}), "NOT_FOUND.*no model 'é'"),
        (lambda: infer(client, "net", {"ids": tokens(0)}), "INVALID_ARGUMENT.*hint: its inputs are 'images'"),
        (client.get_log_settings, "UNIMPLEMENTED"),
    ]:
        with pytest.raises(InferenceServerException, match=status):
            call()


def test_chunks_pipelining_and_expect(server):
    body, start = json.dumps(ids()).encode(), b"POST /v2/models/lookup/infer HTTP/1.1\r\n"
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:9], body[9:], b""))
    with server.connect() as connection:
        connection.sendall(start + b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n")
        assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(chunks + start + b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200 OK") == 2


def test_what_keeps_it_from_starting(server, folder):
    free = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]
    assert "MODEL or --model-repository" in run_command("serve", status=2).stderr
    taken = f"--grpc-port={server.grpc.partition(':')[2]}"
    assert "choose another --host or --grpc-port" in run_command("serve", "m", free[0], free[2], taken, status=1).stderr
    assert "two models are named 'net'" in run_command("serve", *[folder / "net.engine"] * 2, *free, status=1).stderr
    assert "--model-repository" in run_command("serve", folder, *free, status=1).stderr
