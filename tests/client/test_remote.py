"""The client and a real server: size, concurrency, and time."""

import asyncio
import gc
import multiprocessing
import pickle
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from normd.client import AsyncClient, Client, DeadlineExceededError, InvalidArgumentError, UnavailableError
from tests import reference as ref
from tests.reference import normal, same_bits
from tests.servers import allocated_bytes, children, eventually, is_idle, metric


def test_a_result_larger_than_a_message(remote):
    x = normal((8300, 1024))
    ref.check_norm(remote.layer_norm(x), x)


def test_more_than_two_gibibytes_stream_in_flat_memory(server, remote, tmp_path):
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=(201_500, 4096))  # 3.3 GB, and mostly a hole in its file
    x[-2:] = last = normal((2, 4096))
    front_ends = children(server, "front_end")

    def private_bytes():
        return allocated_bytes(front_ends)

    before = private_bytes()
    tracemalloc.start()
    try:
        remote.layer_norm(x, out=x)
        assert tracemalloc.get_traced_memory()[1] < 128 << 20
    finally:
        tracemalloc.stop()
    assert private_bytes() - before < 256 << 20
    ref.check_norm(np.array(x[-2:]), last)
    assert not x[:-2:1000].any()
    (tmp_path / "x").unlink()


def test_the_longest_row_with_float32_weights_and_one_beyond_it(remote):
    width = remote.info().ops["layer_norm"] // 2
    assert width * 2 == 256 << 20
    x, weight = np.resize(np.array([1, 3], np.float16), width), np.broadcast_to(np.float32(2), width)
    y = remote.layer_norm(x, weight, weight, eps=0)
    assert not y[::2].any()
    assert (y[1::2] == 4).all()
    with pytest.raises(InvalidArgumentError, match=f"the limit of layer_norm is {width * 2}"):
        remote.layer_norm(np.broadcast_to(np.float16(1), width + 1))


@pytest.mark.parametrize("shape", [(2, 3, 700_000), (2, 40, 30_000), (2, 700_000)], ids=str)
def test_samples_larger_than_a_piece(client, shape):
    x, weight = (
        normal(shape, mean=np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2)) % 50),
        normal(shape[1], seed=1),
    )
    stats = client.channel_stats(x, layout="nchw")
    ref.check_channel_stats(stats, x, "nchw")
    y = client.batch_norm(x, stats.mean, stats.var, weight, layout="nchw")
    ref.check_batch_norm(y, x, stats.mean, stats.var, weight, layout="nchw")


def test_threads_share_a_client_and_each_gets_its_own_answer(client):
    def call(seed):
        x, weight = normal((1 + seed % 7 * 300 * (seed % 10 == 0), 512), seed=seed), normal(512, seed=seed + 1)
        ref.check_norm(client.layer_norm(x, weight, eps=seed / 100), x, weight, eps=seed / 100)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(call, range(300)))


@pytest.mark.parametrize("where", ["local", "remote"])
def test_async_client(server, device, where):
    x, weight = normal((2000, 600)), normal(600, seed=1)

    async def main():
        async with AsyncClient.local(device) if where == "local" else AsyncClient(server.address) as client:
            handle = await client.put(weight)
            rows = await asyncio.gather(*(client.layer_norm(row, handle) for row in x[:200]))
            y = await asyncio.create_task(client.layer_norm(x, weight))
            assert same_bits(np.stack(rows), y[:200])
            ref.check_norm(y, x, weight)
            ref.check_channel_stats(await client.channel_stats([x[:5], x[5:]]), x)
            ref.check_gradients(await client.rms_norm_backward(y, x), y, x, centred=False)
            assert (await client.info()).device.startswith(device)
            with pytest.raises(InvalidArgumentError):
                await client.layer_norm(x, weight[1:])

    asyncio.run(main())


def test_a_handle_crosses_once_and_is_freed_when_collected(server, remote):
    x = normal((1, 16384))
    for seed in range(1100):  # more in all than a stream may keep
        weight = remote.put(np.full(16384, seed, np.float32))
        remote.rms_norm(x, weight)
    before = metric(server, "normd_received_bytes_total")
    y = remote.rms_norm(x, weight)
    assert metric(server, "normd_received_bytes_total") - before < x.nbytes + 1000
    ref.check_norm(y, x, np.float32(1099), centred=False)


def test_handles_that_a_stream_has_no_room_for_go_with_the_call(server):
    x = normal((1, 16384))
    with Client(server.address) as client:
        weights = [client.put(np.full(16384, seed, np.float32)) for seed in range(1100)]
        answers = [client.rms_norm(x, weight) for weight in weights]
    ref.check_norm(answers[-1], x, np.float32(1099), centred=False)


def test_shared_memory_does_not_cross_the_socket_and_is_unmapped(server):
    (engine,) = children(server, "engine")

    def mapped_bytes():
        return sum(each.size for each in engine.memory_maps() if each.path.split()[0] == "/memfd:normd")

    with Client(server.addresses[1]) as client:
        x, size = client.empty((20_000, 1000), "float32"), mapped_bytes()
        x[:] = values = normal(x.shape)
        before = metric(server, "normd_received_bytes_total")
        client.layer_norm(x, out=x)
        assert metric(server, "normd_received_bytes_total") - before < 10_000
        ref.check_norm(x, values)
        assert mapped_bytes() > size
        del x
        gc.collect()
        eventually(lambda: mapped_bytes() <= size)


def test_ordinary_arrays_pass_through_shared_memory_whatever_their_rows(server):
    with Client(server.addresses[1]) as client:
        for shape in [(2000, 1000), (5, 600_001), (2, 5_000_000), (2000, 1000)]:
            x, before = normal(shape), metric(server, "normd_received_bytes_total")
            ref.check_norm(client.layer_norm(x), x)
            assert metric(server, "normd_received_bytes_total") - before < 10_000


def test_pickles_as_its_settings(client):
    x = normal((2, 9))
    copy, handle = pickle.loads(pickle.dumps((client, client.put(x[0]))))
    assert same_bits(copy.layer_norm(x, handle), client.layer_norm(x, x[0]))


def test_a_closed_or_collected_client_leaves_no_threads(server):
    before, x = set(threading.enumerate()), normal((2000, 1000))
    client = Client(server.address)
    client.layer_norm(x)
    client.close()
    eventually(lambda: set(threading.enumerate()) <= before)
    ref.check_norm(client.layer_norm(x), x)
    del client
    eventually(lambda: set(threading.enumerate()) <= before)


def test_a_refused_connection_names_the_target():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        target, x = f"127.0.0.1:{unused.getsockname()[1]}", normal((2, 4))
        with pytest.raises(UnavailableError, match=f"{target}.*values of x are now undefined"):
            Client(target).layer_norm(x, out=x)
        with pytest.raises(UnavailableError, match=target):
            Client(target).info()


def test_a_silent_server_is_left_at_the_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        target = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(DeadlineExceededError, match=r"0\.2 s"):
            Client(target, timeout=0.2).layer_norm(normal(4))
        with pytest.raises(TimeoutError):
            asyncio.run(AsyncClient(target, timeout=0.2).layer_norm(normal(4)))


def test_cancelling_stops_the_writes_and_frees_the_server(server):
    x = np.broadcast_to(normal(1024), (200_000, 1024))
    out = np.zeros(x.shape, np.float32)

    async def main():
        async with AsyncClient(server.address) as client:
            task = asyncio.create_task(client.layer_norm(x, out=out))
            while not out[0, 0]:
                await asyncio.sleep(0.001)
            task.cancel()
            await asyncio.wait([task])
            written = np.count_nonzero(out[:, 0])
            ref.check_norm(await client.layer_norm(x[:2000]), x[:2000])
            assert np.count_nonzero(out[:, 0]) == written < len(x)
            eventually(lambda: is_idle(server))

    asyncio.run(main())


def use_in_child(client, handle, x, y):
    assert same_bits(client.layer_norm(x, handle), y)
    assert same_bits(client.layer_norm(x[0], handle), y[0])
    assert client.info().version


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("transport", [0, 1], ids=["tcp", "unix"])
def test_forked_workers_have_connections_of_their_own(server, remote, transport):
    x, client, stop = normal((2000, 1000)), Client(server.addresses[transport], timeout=60), threading.Event()
    arguments = (client, client.put(x[0]), x, remote.layer_norm(x, x[0]))

    def fork_twice():
        workers = [
            multiprocessing.get_context("fork").Process(target=use_in_child, args=arguments, daemon=True)
            for _ in range(2)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(60)
        assert [worker.exitcode for worker in workers] == [0, 0]

    def keep_busy():
        while not stop.is_set():
            use_in_child(*arguments)

    fork_twice()  # before the parent has used the client
    use_in_child(*arguments)
    fork_twice()  # after
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            fork_twice()  # and while
        finally:
            stop.set()
        busy.result()


def test_client_metrics(server):
    registry, x = CollectorRegistry(), normal((3, 10))
    Client(server.address, metrics=registry).rms_norm(x)
    with pytest.raises(InvalidArgumentError):
        asyncio.run(AsyncClient(server.address, metrics=registry).rms_norm(x, eps=-1))
    for code in ("OK", "INVALID_ARGUMENT"):
        assert registry.get_sample_value("normd_client_requests_total", {"op": "rms_norm", "code": code}) == 1
    assert registry.get_sample_value("normd_client_request_duration_seconds_count", {"op": "rms_norm"}) == 2
    assert registry.get_sample_value("normd_client_input_bytes_total", {"op": "rms_norm"}) == x.nbytes
