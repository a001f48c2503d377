"""Collects spans, as an OpenTelemetry collector would."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.spans = {}
        self.settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def redis_spans(self):
        return [
            span
            for span in list(self.spans.values())
            if any(a.key == "db.system.name" and a.value.string_value == "redis" for a in span.attributes)
        ]


class Receiver(BaseHTTPRequestHandler):
    """Receives spans by OTLP over HTTP."""

    def do_POST(self):
        request = ExportTraceServiceRequest.FromString(self.body())
        for resource in request.resource_spans:
            for scope in resource.scope_spans:
                self.server.spans.update((span.span_id, span) for span in scope.spans)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def body(self):
        if length := self.headers["Content-Length"]:
            return self.rfile.read(int(length))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *_):
        pass
