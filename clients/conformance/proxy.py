"""A TCP proxy that reads HTTP/2 frame headers, to count RPCs and to lose or hold their answers."""

import socket
import threading
from contextlib import suppress

PREFACE_SIZE, FRAME_HEADER_SIZE = 24, 9
DATA, HEADERS = 0, 1


class Proxy:
    def __init__(self, upstream):
        """`upstream` returns the server's address, or None while it is down."""
        self.upstream = upstream
        self.rpcs = 0
        self.lose_next_answer = False
        self.passing = threading.Event()
        self.passing.set()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.sockets = [self.listener]
        threading.Thread(target=self.accept, daemon=True).start()

    def close(self):
        self.passing.set()
        cut(*self.sockets)

    def accept(self):
        with suppress(OSError), self.listener:
            while True:
                threading.Thread(target=self.serve, args=self.listener.accept()[:1], daemon=True).start()

    def serve(self, client):
        with suppress(OSError), client:
            if not (address := self.upstream()):
                return
            with socket.create_connection(address.rsplit(":", 1)) as server:
                self.sockets += [client, server]
                threading.Thread(target=relay, args=(server, client, 0, self.on_answer), daemon=True).start()
                relay(client, server, PREFACE_SIZE, self.on_request)

    def on_request(self, frame_type):
        self.rpcs += frame_type == HEADERS

    def on_answer(self, frame_type):
        # A stream's HEADERS come before any of its answers.
        if frame_type != DATA:
            return
        self.passing.wait()
        if self.lose_next_answer:
            self.lose_next_answer = False
            raise ConnectionAbortedError


def relay(source, sink, preface_size, on_frame):
    with suppress(OSError), source.makefile("rb") as frames:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sink.sendall(frames.read(preface_size))
        while len(header := frames.read(FRAME_HEADER_SIZE)) == FRAME_HEADER_SIZE:
            on_frame(header[3])
            sink.sendall(header + frames.read(int.from_bytes(header[:3])))
    cut(source, sink)


def cut(*sockets):
    for one in sockets:
        with suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
