"""Runs the commands of clients/conformance through `Client` or `AsyncClient`, as its argument says."""

import asyncio
import base64
import inspect
import json
import queue
import sys
import threading
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import grpc
from opentelemetry import context, propagate, trace
from opentelemetry.sdk.trace import TracerProvider

import tallybox
from tallybox import v1
from tallybox._transport import finish

Command = dict[str, Any]
BLOCKING = sys.argv[1] == "blocking"
TIMES = ("ttl", "timeout", "wait", "lease_ttl", "refresh_before", "failure_ttl")


@dataclass
class Record:
    name: str
    scores: list[int]


class LoaderError(Exception):
    pass


TYPES = {"text": str, "bytes": bytes, "integer": int, "record": Record}
FAILURES = {
    asyncio.CancelledError: "CANCELLED",
    LoaderError: "LOADER",
    tallybox.LoadError: "LOAD_FAILED",
    tallybox.LockBusyError: "LOCK_BUSY",
    tallybox.LockLostError: "LOCK_LOST",
}

client: Any = None
resumes: dict[int, Any] = defaultdict(queue.SimpleQueue if BLOCKING else asyncio.Queue)
tasks: dict[int, asyncio.Task[None]] = {}
printing = threading.Lock()


def say(command: Command, **message: Any) -> None:
    def plain(value: Any) -> Any:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else asdict(value)

    with printing:
        print(json.dumps({"id": command["id"], **message}, default=plain), flush=True)


async def done(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


async def pause(command: Command, running: Any) -> Any:
    say(command, running=running)
    resume = await done(resumes[command["id"]].get())
    if resume["do"] == "cancel":
        raise asyncio.CancelledError
    if resume.get("error"):
        raise LoaderError("é" * 2000)
    return resume.get("values")


def as_loader(load: Any) -> Any:
    return (lambda *keys: finish(load(*keys))) if BLOCKING else load


async def hold(command: Command, options: dict[str, Any]) -> None:
    if not BLOCKING:
        async with client.lock(command["key"], **options) as lock:
            await pause(command, lock.fence)
        return
    with client.lock(command["key"], **options) as lock:

        def stop_when_lost() -> None:
            lock.lost.wait()
            resumes[command["id"]].put({"do": "resume"})

        threading.Thread(target=stop_when_lost, daemon=True).start()
        await pause(command, lock.fence)


async def limit(command: Command, times: dict[str, float]) -> Any:
    rules = [tallybox.fixed_window(command["limit"], 3600)] if "limit" in command else []
    fallback = command.get("fallback", "raise")
    limiter = client.limiter(*rules, policy=command.get("policy", ""), when_unreachable=fallback, **times)
    charge = {name: command[name] for name in ("cost", "subkey") if name in command}
    if command["do"] == "reserve":
        reservation = await done(limiter.reserve(command["key"], **charge))
        return {
            "allowed": bool(reservation),
            "settled": await done(limiter.settle(reservation, cost=command["settle"])),
        }
    decision = await done((limiter.peek if command.get("peek") else limiter.allow)(command["key"], **charge))
    return {"allowed": decision.allowed, "remaining": decision.rules[0].remaining if decision.rules else None}


async def perform(command: Command) -> Any:
    global client
    times = {
        name: tallybox.NO_EXPIRY if command[name] == "forever" else command[name] / 1000
        for name in TIMES
        if name in command
    }
    key, kind, tags = command.get("key", ""), TYPES[command.get("type", "text")], command.get("tags", ())
    match command["do"]:
        case "connect":
            if client:
                await done(client.close())
            options: dict[str, Any] = {name: command[name] for name in ("namespace", "token") if name in command}
            if "ca" in command:
                options["tls"] = grpc.ssl_channel_credentials(Path(command["ca"]).read_bytes())
            options |= times
            client = (tallybox.Client if BLOCKING else tallybox.AsyncClient)(command["address"], **options)
        case "cancel" if not BLOCKING:
            tasks[command["target"]].cancel()
        case "resume" | "cancel":
            resumes[command["target"]].put_nowait(command)
        case "get":
            return await done(client.cache(kind).get(key))
        case "get_many":
            return await done(client.cache(kind).get_many(command["keys"]))
        case "set":
            value = command["value"]
            value = base64.b64decode(value) if kind is bytes else Record(**value) if kind is Record else value
            await done(client.cache(kind, **times).set(key, value))
        case "set_many":
            await done(client.set_many(command["values"], **times))
        case "delete":
            return await done(client.delete(*command["keys"]))
        case "expire":
            return await done(client.expire(key, **times))
        case "ttl":
            ttl = await done(client.ttl(key))
            return "forever" if ttl == tallybox.NO_EXPIRY else ttl and ttl * 1000
        case "incr":
            return await done(client.incr(key, command.get("by", 1), **times))
        case "zincr_by":
            return (await done(client.rpc.ZIncrBy(v1.ZIncrByRequest(key=key, member="ada")))).score
        case "invalidate":
            return await done(client.invalidate_tags(*tags))
        case "limit" | "reserve":
            return await limit(command, times)
        case "load":

            async def load() -> Any:
                return (await pause(command, [key]))[key]

            return await done(client.cache(str, **times).get_or_load(key, as_loader(load), tags=tags))
        case "load_many":
            load_many = as_loader(lambda keys: pause(command, keys))
            return await done(client.cache(str, **times).get_or_load_many(command["keys"], load_many, tags=tags))
        case "lock":
            await hold(command, times | {"limit": command.get("limit", 1)})
    return None


async def answer(command: Command) -> None:
    context.attach(propagate.extract({"traceparent": command.get("parent", "")}))
    try:
        say(command, gives=await perform(command))
    except tallybox.CallError as error:
        say(command, fails=error.reason or error.code.name)
    except BaseException as error:  # noqa: BLE001, since the scenario is to hear of any
        say(command, fails=FAILURES.get(type(error), repr(error)))


def serve_with_threads() -> None:
    def run(command: Command, start: threading.Barrier) -> None:
        start.wait()
        finish(answer(command))

    for commands in map(json.loads, sys.stdin):
        start = threading.Barrier(len(commands))
        for command in commands:
            threading.Thread(target=run, args=(command, start), daemon=True).start()


async def serve_with_tasks() -> None:
    while line := await asyncio.to_thread(sys.stdin.readline):
        tasks.update({command["id"]: asyncio.create_task(answer(command)) for command in json.loads(line)})


if __name__ == "__main__":
    trace.set_tracer_provider(TracerProvider())
    if BLOCKING:
        serve_with_threads()
    else:
        asyncio.run(serve_with_tasks())
