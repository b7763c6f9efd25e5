"""Other ways to serve layer norm, each as a server to run in a process, and a client's call."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from normd.v1 import normd_pb2 as pb

WIDTH = 4096
UNLIMITED = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]


def weight_and_bias():
    return np.random.default_rng(0).standard_normal((2, WIDTH), np.float32)


class Obvious:
    """One grpcio process with a thread pool: a unary call, the tensor in a `bytes` field, and torch."""

    @staticmethod
    def serve(device, announce):
        import torch

        weight, bias = torch.from_numpy(weight_and_bias()).to(device)

        def layer_norm(request, context):
            x = torch.from_numpy(np.frombuffer(request.data, np.float32).reshape(request.shape).copy()).to(device)
            y = torch.nn.functional.layer_norm(x, (WIDTH,), weight, bias)
            return pb.Tensor(shape=y.shape, data=y.cpu().numpy().tobytes())

        handler = grpc.unary_unary_rpc_method_handler(layer_norm, pb.Tensor.FromString, pb.Tensor.SerializeToString)
        handlers = [grpc.method_handlers_generic_handler("Obvious", {"LayerNorm": handler})]
        server = grpc.server(ThreadPoolExecutor(8), handlers, options=UNLIMITED)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        announce(f"127.0.0.1:{port}")
        server.wait_for_termination()

    def __init__(self, address):
        self._channel = grpc.insecure_channel(address, UNLIMITED)
        self._call = self._channel.unary_unary("/Obvious/LayerNorm", pb.Tensor.SerializeToString, pb.Tensor.FromString)

    def __call__(self, x):
        reply = self._call(pb.Tensor(shape=x.shape, data=x.tobytes()))
        return np.frombuffer(reply.data, np.float32).reshape(reply.shape)


class FlightEcho:
    """Arrow Flight sending the tensor back as it came, over eight connections. It computes nothing."""

    CONNECTIONS = 8

    @staticmethod
    def serve(device, announce):
        from pyarrow import flight

        class Echo(flight.FlightServerBase):
            def do_exchange(self, context, descriptor, reader, writer):
                writer.begin(reader.schema)
                for chunk in reader:
                    writer.write_batch(chunk.data)

        server = Echo("grpc://127.0.0.1:0")
        announce(f"127.0.0.1:{server.port}")
        server.serve()

    def __init__(self, address):
        from pyarrow import flight

        options = [("grpc.use_local_subchannel_pool", 1)]
        self._clients = [flight.connect(f"grpc://{address}", generic_options=options) for _ in range(self.CONNECTIONS)]
        self._pool, self._out = ThreadPoolExecutor(2 * self.CONNECTIONS), None

    def __call__(self, x):
        self._out = np.empty_like(x) if self._out is None else self._out
        parts = (np.array_split(array.reshape(-1), self.CONNECTIONS) for array in (x, self._out))
        list(self._pool.map(self._exchange, self._clients, *parts))
        return self._out

    def _exchange(self, client, x, out):
        import pyarrow
        from pyarrow import flight

        writer, reader = client.do_exchange(flight.FlightDescriptor.for_command(b"echo"))

        def write():
            table = pyarrow.table({"x": x})
            writer.begin(table.schema)
            writer.write_table(table, max_chunksize=1 << 19)
            writer.done_writing()

        writing, position = self._pool.submit(write), 0
        for chunk in reader:
            out[position : position + chunk.data.num_rows] = chunk.data.column(0).to_numpy()
            position += chunk.data.num_rows
        writing.result()
        writer.close()
