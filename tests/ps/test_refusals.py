import pytest
import safetensors.torch
import torch
from grpc import StatusCode
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuemb
from gpuemb.distributed.messages import in_bytes, pack, unpack
from gpuemb.ps import Credentials, attach, plain_rows
from gpuemb.ps.bodies import Spool
from gpuemb.ps.protocol import plain
from gpuemb.ps.shard import Shard
from gpuemb.rpc.errors import RpcError
from gpuemb.rpc.security import Listener
from gpuemb.store.files import BusyError
from tests.distributed.support import IDS
from tests.engine.support import train
from tests.ps.support import addresses
from tests.rpc.support import make_certificate


def trained_on(shards, **options):
    module = gpuemb.Embedding(4)
    tier = attach(module, shards, **options)
    train(module, gpuemb.optim.Adagrad(module), IDS)
    return module, tier


def test_wrong_shard_lists(start_shards):
    a, b, c, d, new = addresses(start_shards(5))
    trained_on([a, b]), trained_on([c, d])
    for wrong, cause in [
        ([b, a], "is shard 1 of 2 .* listed as shard 0 of 2"),
        ([a], "is shard 0 of 2 .* listed as shard 0 of 1"),
        ([a, d], f"{d} is shard 1 of 2 of run"),
        ([a, new], f"{new} is empty"),
        ([new, b], f"{new} is empty"),
        ([new, new], "the same server"),
        ([], "from 1 to"),
        (["nowhere"], "host:port"),
    ]:
        module = gpuemb.Embedding(4)
        with pytest.raises(ValueError, match=cause):
            attach(module, wrong)
        assert module.remote is None


def test_a_shard_keeps_the_position_that_it_was_given(start_shards):
    with pytest.raises(RpcError, match="started as shard 1 of 2"):
        trained_on(addresses(start_shards(1, position=(1, 2))))


def test_wrong_tables_and_optimizers(start_shards):
    shards = addresses(start_shards(2))
    module, _ = trained_on(shards)
    for wrong, cause in [
        (gpuemb.Embedding(8), "dim of table 'table' is 8, not 4"),
        (gpuemb.Embedding(4, ttl=5), "ttl of table 'table' is 5.0, not the default"),
        (gpuemb.EmbeddingCollection([gpuemb.TableConfig("user", 4)]), r"the tables are \['user'\]"),
        (torch.nn.Sequential(gpuemb.Embedding(4)), "another model"),
        (torch.nn.Linear(1, 1), "no gpuemb table"),
        (module, "already"),
    ]:
        with pytest.raises(ValueError, match=cause):
            attach(wrong, shards)
    before = module.table.read(IDS)
    with pytest.raises(RpcError, match="trained with adagrad, and adam"):
        train(module, gpuemb.optim.Adam(module), IDS)
    assert torch.equal(module.table.read(IDS), before)


def test_a_shard_that_comes_back_without_its_directory(start_shards, tmp_path):
    (shard,) = start_shards(1)
    module, _ = trained_on([shard.address])
    with pytest.raises(BusyError):
        Shard(shard.directory)
    shard.stop()
    shard.directory = tmp_path / "elsewhere"
    shard.start()
    with pytest.raises(RpcError, match="another --dir"):
        module(IDS)
    trained_on([shard.address])
    with pytest.raises(RpcError, match="wrong shard list"):
        module(IDS)


def test_tls_tokens_and_roles(start_shards, tmp_path):
    certificate, key = make_certificate(tmp_path)
    listener = Listener(certificate=certificate, key=key, token="reader", write_token="writer")
    shards = addresses(start_shards(2, listener=listener))
    writer, _ = trained_on(shards, credentials=Credentials("writer", certificate))
    for token, cause in [(None, "needs the header"), ("other", "token is wrong")]:
        with pytest.raises(RpcError, match=cause):
            trained_on(shards, credentials=Credentials(token, certificate))
    with pytest.raises(RpcError, match="needs TLS"):
        trained_on(shards, credentials=Credentials("writer"), timeout=0.2)
    with pytest.raises(RpcError, match="does not use TLS"):
        trained_on(addresses(start_shards(1)), credentials=Credentials("writer", certificate), timeout=0.2)
    reader = gpuemb.Embedding(4)
    attached = attach(reader, shards, credentials=Credentials("reader", str(certificate)))
    assert torch.equal(reader(IDS), writer(IDS))
    with Spool() as spool:
        assert spool.receive(attached.tier.versions(0, None)).manifest.kind == "base"
    for write in [
        lambda: train(reader, gpuemb.optim.Adagrad(reader), IDS),
        lambda: reader.table.write([1], torch.ones(1, 4)),
        lambda: reader.table.erase(IDS),
        reader.table.expire,
        attached.publish_dense,
        attached.snapshot,
        lambda: (gpuemb.set_time(reader, 1e9), reader(IDS)),
    ]:
        with pytest.raises(RpcError, match="may only read"):
            write()


def test_malformed_requests_are_the_callers_fault(start_shards):
    module, attached = trained_on(addresses(start_shards(1)))
    tier, ids, before = attached.tier, torch.tensor([1]), module.table.read(IDS)
    push = {"module": "", "lengths": [1], "rule": "adagrad", "options": {}}
    gradient = {"ids": ids, "counts": ids.int(), "rows": torch.ones(4)}
    for method, request in [
        ("Read", plain()),
        ("Read", plain(module="other")),
        ("Read", pack(in_bytes, {"module": "", "lengths": [2], "wants": ["rows"]}, ids=ids)),
        ("Read", pack(in_bytes, {"module": "", "lengths": [-1, 2], "wants": ["rows"]}, ids=ids)),
        ("Push", pack(in_bytes, push, **gradient)),
        ("Push", pack(in_bytes, push, **gradient | {"rows": torch.ones(8)})),
        ("Stats", plain(module="", table=1)),
        ("Rows", plain()),
        ("Rows", plain()._replace(body=plain_rows.request("", -1, ids))),
        ("Restart", plain(module="", progress={})),
        ("Register", plain(place=["run", 1, 1], modules={}, is_published=False)),
        ("Register", plain(place=["run", 0, 1], modules={"new": {"tables": [{}], "progress": {}}}, is_published=False)),
    ]:
        with pytest.raises(RpcError) as refusal:
            tier.change(method, [request])
        assert refusal.value.code == StatusCode.INVALID_ARGUMENT
    assert torch.equal(module.table.read(IDS), before)


BODY = pack(in_bytes, {"lengths": [3]}, ids=torch.arange(3), rows=torch.ones(4), found=torch.ones(3).byte()).body


def test_messages_are_safetensors():
    theirs, ours = safetensors.torch.load(BODY), unpack(BODY).tensors
    assert not theirs.pop("gap").any()
    assert {name: one.tolist() for name, one in theirs.items()} == {name: one.tolist() for name, one in ours.items()}


@settings(max_examples=400)
@given(st.integers(0, len(BODY)), st.integers(0, 3), st.binary(max_size=3) | st.sampled_from([b"-", b"9", b"[", b'"']))
def test_a_damaged_message_is_read_within_its_bounds_or_refused(position, removed, inserted):
    body = BODY[:position] + inserted + BODY[position + min(removed, len(inserted) or removed) :]
    try:
        message = unpack(body)
    except ValueError:
        return
    assert all(tensor.nbytes <= len(body) for tensor in message.tensors.values())


ROWS_REQUEST = plain_rows.request("a\n", 1, torch.arange(3))


@settings(max_examples=300)
@given(st.integers(0, len(ROWS_REQUEST)), st.integers(0, 9), st.binary(max_size=3))
def test_a_damaged_request_for_rows_is_read_within_its_bounds_or_refused(position, removed, inserted):
    body = ROWS_REQUEST[:position] + inserted + ROWS_REQUEST[position + removed :]
    try:
        module, table, ids = plain_rows.parse_request(body)
    except ValueError:
        assert body != ROWS_REQUEST
    else:
        assert body[8:] == ids.numpy().tobytes() + module.encode(errors="surrogatepass")
        assert body != ROWS_REQUEST or (module, table) == ("a\n", 1)
