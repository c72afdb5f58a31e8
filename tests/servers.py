"""A server of the test's own, on free ports of the loopback address."""

import http.client
import json
import re
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from helpers import COMMAND

both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])


class Server:
    def __init__(self, *arguments):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        ports = [f"--{name}-port=0" for name in ("http", "grpc", "metrics")]
        command = [COMMAND, "serve", *map(str, arguments), *ports]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._log, text=True)
        addresses = re.findall(r"127\.0\.0\.1:\d+", self.process.stdout.readline())
        assert len(addresses) == 3, self.log
        self.http, self.grpc, self.metrics = addresses

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        try:
            self.process.terminate()
            assert self.process.wait(60) == 0, self.log
        finally:
            self.process.kill()
            self.process.stdout.close()
            self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def resident_bytes(self):
        return 1024 * int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])

    def ask(self, path, body=None, headers=None, *, method=None, address=None):
        """The status and the body. A dictionary is sent as JSON."""
        connection = http.client.HTTPConnection(address or self.http, timeout=60)
        try:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            reply = connection.getresponse()
            return reply.status, reply.read()
        finally:
            connection.close()

    def json(self, path, body=None, headers=None):
        status, reply = self.ask(path, body, headers)
        assert status == 200, reply
        return json.loads(reply)

    def client(self, protocol):
        return getattr(tritonclient, protocol).InferenceServerClient(getattr(self, protocol))

    def connect(self, address=None):
        host, port = (address or self.http).split(":")
        return socket.create_connection((host, int(port)), timeout=60)


def json_tensor(name, array, datatype):
    return {"name": name, "datatype": datatype, "shape": list(array.shape), "data": array.ravel().tolist()}


def infer(client, model, inputs, outputs=None, **options):
    """Through either of Triton's clients. `outputs` gives each name its keywords."""
    module = tritonclient.http if isinstance(client, tritonclient.http.InferenceServerClient) else tritonclient.grpc
    given = [
        module.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in inputs.items()
    ]
    wanted = outputs and [module.InferRequestedOutput(name, **keywords) for name, keywords in outputs.items()]
    return client.infer(model, given, outputs=wanted, **options)
