"""What only Python has: forks, event loops, and streams through the stub."""

import asyncio
import pickle
import sys
import uuid

import pytest

import tallybox
from drivers import CLIENTS
from support import run
from tallybox import v1

FORK = """
import asyncio, os, sys, tallybox

blocking, awaiting = tallybox.Client(sys.argv[1], timeout=30), tallybox.AsyncClient(sys.argv[1], timeout=30)
count = {"blocking": lambda: blocking.incr("n"), "asyncio": lambda: asyncio.run(awaiting.incr("n"))}
before, after = count[sys.argv[2]], count[sys.argv[3]]

before()
for _ in range(3):
    if not (child := os.fork()):
        try:
            after()
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
print(after())
"""


def count_around_forks(address, before, after):
    return run(sys.executable, "-c", FORK, address, before, after, PYTHONPATH=CLIENTS / "python/src").stdout.decode()


@pytest.mark.parametrize("after", ["blocking", "asyncio"])
def test_a_client_works_on_both_sides_of_a_fork_with_ids_of_its_own(after, address):
    assert count_around_forks(address, "blocking", after) == "5\n"


def test_an_async_client_that_was_in_use_before_a_fork_says_so_instead_of_hanging(address):
    assert count_around_forks(address, "asyncio", "asyncio").count("before this process was forked") == 3


def test_cancelling_the_first_call_of_a_turn_leaves_the_others_alone(address):
    async def main():
        async with tallybox.AsyncClient(address, timeout=30) as client:
            first, *others = [asyncio.create_task(client.incr("n")) for _ in range(3)]
            await asyncio.sleep(0)
            first.cancel()
            return sorted(await asyncio.gather(*others))

    assert asyncio.run(main()) == [1, 2]


def test_a_request_that_is_sent_twice_counts_twice(address):
    request = v1.IncrRequest(key="n")
    with tallybox.Client(address, timeout=30) as client:
        assert [client.rpc.Incr(request).value for _ in range(2)] == [1, 2]


def test_a_stream_is_in_the_clients_namespace(address):
    with tallybox.Client(address, namespace="news", timeout=30) as client:
        events = client.rpc.Subscribe(v1.SubscribeRequest(channels=["today"]), timeout=30)
        assert next(events).HasField("ready")
        client.rpc.Publish(v1.PublishRequest(channel="today", value=b"hello"))
        assert next(events).message.value == b"hello"


def test_a_type_that_stands_for_text_is_stored_as_text(address):
    value = uuid.uuid4()
    with tallybox.Client(address, timeout=30) as client:
        client.cache(uuid.UUID).set("id", value)
        assert (client.get("id"), client.cache(uuid.UUID).get("id")) == (str(value).encode(), value)


def test_an_error_can_be_sent_to_another_process(address):
    with tallybox.Client(address, timeout=30) as client, pytest.raises(tallybox.CallError) as raised:
        client.get("")
    assert pickle.loads(pickle.dumps(raised.value)).reason is tallybox.Reason.INVALID_FIELD


def test_a_misspelled_option_and_a_string_for_a_list_are_refused():
    with pytest.raises(TypeError, match="namspace"):
        tallybox.Client(namspace="shop")
    with pytest.raises(TypeError, match="several strings"):
        tallybox.Client().get_many("key")
