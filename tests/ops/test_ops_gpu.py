"""What only a real GPU can show of `ops`: graphs, streams and huge arrays."""

import numpy as np
import pytest

from sluicedb import ops

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def everything(x):
    selected = [out for k in (10, 2000, 9000) for out in ops.topk(x, k)]
    return [*selected, ops.argmax(x), ops.argmin(x), ops.column_dot(x, x)]


def test_a_graph_replays_on_new_data():
    x = torch.randn(6, 200_000, device="cuda")
    everything(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = everything(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, everything(x)))


def test_work_follows_the_current_stream_without_waiting():
    x, stream = torch.zeros(6, 200_000, device="cuda"), torch.cuda.Stream()
    fresh = torch.randn_like(x)
    wanted = everything(fresh)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        everything(x)  # so that this stream's memory is there already
        torch.cuda._sleep(10**9)
        x.copy_(fresh)
        found = everything(x)
        assert not stream.query()
    stream.synchronize()
    assert all(map(torch.equal, found, wanted))


@pytest.mark.parametrize("shape", [(2**31 + 4096,), (2**19 + 1, 4096)])
def test_more_than_two_to_the_31_items(shape):
    if torch.cuda.mem_get_info()[0] < 8 * 2**30:
        pytest.skip("needs 8 GiB of free GPU memory")
    x = torch.zeros(shape, dtype=torch.float16, device="cuda")
    x.view(-1)[-2:] = 3
    last = shape[-1] - 1
    assert ops.argmax(x).view(-1)[-1] == last - 1
    for k in (3, 5000) if x.ndim == 1 else (3,):
        assert ops.topk(x, k)[1].view(-1, k)[-1].tolist() == [last - 1, last, *range(k - 2)]
    assert ops.column_dot(x, x).sum() == 18
    del x
    torch.cuda.empty_cache()


def test_operands_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="a is on cuda:0 and b is on cpu"):
        ops.column_dot(torch.ones(3, device="cuda:0"), np.ones(3))
