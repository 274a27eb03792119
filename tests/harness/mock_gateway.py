"""A gateway on loopback that answers as a test says, for failures that the real one gives only by chance."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

import thimble
from harness import install
from harness.api import METHODS


class Attempt:
    """One call as it arrived. `number` counts from 1 among those of its method and tenant."""

    def __init__(self, method, requests, number, context):
        self.method = method
        self.requests = requests
        self.request = requests[0]
        self.number = number
        self.context = context

    def refuse(self, reason, code=grpc.StatusCode.UNAVAILABLE, message="Refused.", **metadata):
        info = error_details_pb2.ErrorInfo(reason=reason, domain="thimble.dev", metadata=metadata)
        status = status_pb2.Status(code=code.value[0], message=message)
        status.details.add().Pack(info)
        self.context.abort_with_status(rpc_status.to_status(status))

    def hold(self, seconds=None):
        """Stays silent until the caller has gone, or for this long."""
        ended = threading.Event()
        if self.context.add_callback(ended.set):
            ended.wait(seconds)


class MockGateway(grpc.GenericRpcHandler):
    """`answer` is given each Attempt. It returns the fields of the reply, or for a stream an iterable of them."""

    def __init__(self, folder, answer):
        self.counts = Counter()
        self._answer = answer
        self._lock = threading.Lock()
        certificate, key = install.certificate(folder, "IP:127.0.0.1")
        credentials = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
        self._server = grpc.server(ThreadPoolExecutor(64), [self])
        self.address = f"127.0.0.1:{self._server.add_secure_port('127.0.0.1:0', credentials)}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()

    def client(self, address=None, kind=thimble.Client, **options):
        return kind(address or self.address, ca_file=install.CA, token="mock", **options)

    def variables(self, address=None):
        return {"THIMBLE_ADDR": address or self.address, "THIMBLE_CA_FILE": str(install.CA), "THIMBLE_TOKEN": "mock"}

    def service(self, handler_call_details):
        if not handler_call_details.method.startswith("/thimble.v1."):
            return None
        method = METHODS[handler_call_details.method.rpartition("/")[2]]
        reply = GetMessageClass(method.output_type)

        def handle(requests, context):
            received = list(requests)
            key = (method.name, received[0].tenant)
            with self._lock:
                self.counts[key] += 1
                attempt = Attempt(method.name, received, self.counts[key], context)
            answer = self._answer(attempt)
            for fields in (answer or ()) if method.server_streaming else [answer or {}]:
                yield reply(**fields)

        # On the wire, every shape of call is a stream each way.
        parse = GetMessageClass(method.input_type).FromString
        return grpc.stream_stream_rpc_method_handler(handle, parse, reply.SerializeToString)
