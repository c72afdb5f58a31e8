"""The server under many clients, slow ones, a full queue and SIGTERM."""

import contextlib
import http.client
import json
import queue
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

import anybatch
from helpers import LOOKUP, TABLE, tokens
from servers import Server, both_protocols, infer, json_tensor

INFER = "/v2/models/lookup/infer"


@pytest.fixture
def model(tmp_path):
    onnx.save(LOOKUP, tmp_path / "lookup.onnx")
    return tmp_path / "lookup.onnx"


def request(ids, **more):
    return json.dumps({"inputs": [json_tensor("ids", ids, "INT64")]} | more).encode()


def whole_request(ids):
    return b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (INFER.encode(), len(request(ids)), request(ids))


def metric(server, start, end=""):
    lines = server.ask("/metrics", address=server.metrics)[1].decode().splitlines()
    return next(int(line.split()[-1]) for line in lines if line.startswith(f"nv_inference_{start}") and end in line)


def await_metric(server, value, *name):
    deadline = time.monotonic() + 60
    while metric(server, *name) != value:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("turns", [40, pytest.param(157, marks=pytest.mark.full)])
def test_sixty_four_clients_with_bad_requests_and_dropped_connections(model, turns):
    engine = anybatch.build(model, device="cpu")
    samples = [tokens(i, 1 + i % 3) for i in range(turns)]
    expected = [engine.run(ids)["mean"].tobytes() for ids in samples]

    def over_http(connection, name, ids):
        connection.request("POST", INFER, request(ids).replace(b'"ids"', f'"{name}"'.encode()))
        reply = json.loads(connection.getresponse().read())
        return reply.get("error") or np.float32(reply["outputs"][1]["data"]).tobytes()

    def over_grpc(client, name, ids):
        try:
            return infer(client, "lookup", {name: ids}).as_numpy("mean").tobytes()
        except InferenceServerException as error:
            return error.message()

    def one_client(number):
        ask = over_http if number % 4 else over_grpc
        client = http.client.HTTPConnection(server.http) if number % 4 else server.client("grpc")
        for turn in range(len(samples)):
            i = (turn + 5 * number) % len(samples)
            if turn % 40 == number % 40:
                assert f"no input 'ids{number}'" in ask(client, f"ids{number}", samples[i])
            elif turn % 40 == (number + 20) % 40:
                assert "out of range" in ask(client, "ids", samples[i] + 50)
            else:
                assert ask(client, "ids", samples[i]) == expected[i]
            if turn % 50 == 0:
                with server.connect() as dropped:
                    dropped.sendall(whole_request(samples[i])[: 3 * number + turn])
        client.close()

    with Server(model, "--device=cpu", "--quiet") as server, ThreadPoolExecutor(64) as pool:
        list(pool.map(one_client, range(64)))
        assert metric(server, "exec_count") < metric(server, "request_success")
        assert not server.log
        if 64 * turns > 10_000:
            before = server.resident_bytes
            list(pool.map(one_client, range(64)))
            print(f"{before} bytes resident, then {server.resident_bytes}")
            assert server.resident_bytes - before < 4 << 20


@both_protocols
def test_a_full_queue_refuses_and_sigterm_answers_the_rest(model, protocol):
    def ask(i):
        return infer(server.client(protocol), "lookup", {"ids": tokens(4 * i)}).as_numpy("rows")

    with Server(model, "--max-delay=2", "--max-queue=3", "--shapes=ids:1x2") as server, ThreadPoolExecutor(4) as pool:
        idle = server.connect()
        futures = [pool.submit(ask, i) for i in range(4)]
        await_metric(server, 1, "request_failure", "REJECTED")
        server.process.terminate()
        [refused] = [future for future in futures if future.exception()]
        assert refused.exception().status() in ("503", "StatusCode.UNAVAILABLE")
        assert "the queue is full" in refused.exception().message()
        for i, future in enumerate(futures):
            assert future is refused or np.array_equal(future.result(), TABLE[tokens(4 * i)])
        assert server.process.wait(60) == 0
        idle.close()


def test_sigterm_ends_an_open_stream(model):
    with Server(model) as server:
        client, replies = server.client("grpc"), queue.Queue()
        client.start_stream(lambda result, error: replies.put(error or result))
        given = tritonclient.grpc.InferInput("ids", [1, 2], "INT64").set_data_from_numpy(tokens(0))
        client.async_stream_infer("lookup", [given])
        np.testing.assert_array_equal(replies.get(timeout=60).as_numpy("rows"), TABLE[tokens(0)])
        server.process.terminate()
        assert "the server is stopping" in str(replies.get(timeout=60))
        assert server.process.wait(60) == 0


def test_a_request_whose_client_has_gone_or_whose_timeout_has_passed_is_not_run(model):
    with Server(model, "--max-delay=1.5") as server:
        with server.connect() as connection:
            connection.sendall(whole_request(tokens(0)))
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            infer(server.client("grpc"), "lookup", {"ids": tokens(0)}, client_timeout=0.5)
        status, reply = server.ask(INFER, request(tokens(0), parameters={"timeout": 1}))
        assert (status, json.loads(reply)) == (503, {"error": "the request's timeout passed in the queue"})
        await_metric(server, 2, "request_failure", "CANCELED")
        assert metric(server, "exec_count") == 0


def test_slow_clients_are_cut_off_and_connections_are_limited(model):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with Server(model) as server, contextlib.ExitStack() as stack:
        silent_grpc = stack.enter_context(server.connect(server.grpc))
        slow, *silent = (stack.enter_context(server.connect()) for _ in range(1024))
        slow.sendall(whole_request(tokens(0))[:-5])
        with server.connect() as one_more:
            assert one_more.recv(999).startswith(b"HTTP/1.1 503")
        assert metric(server, "request_success") == 0
        assert slow.recv(999).startswith(b"HTTP/1.1 408")
        assert all(connection.recv(999) == b"" for connection in silent)
        assert len(silent_grpc.makefile("rb").read()) < 99
        assert server.ask(INFER, request(tokens(0)))[0] == 200
