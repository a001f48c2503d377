# Tallybox, Valkey and Jaeger, for trying it out on one machine: docker compose up
name: tallybox

services:
  tallybox:
    build: .
    environment:
      TALLYBOX_REDIS_URL: redis://valkey:6379
      TALLYBOX_METRICS_LISTEN: 0.0.0.0:9464
      # Every caller is admin, which is why the ports are published on loopback only.
      TALLYBOX_ALLOW_ANONYMOUS: "true"
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
    ports:
      - 127.0.0.1:50051:50051 # gRPC
      - 127.0.0.1:9464:9464 # Prometheus metrics
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 15s # Longer than the drain timeout.
    depends_on:
      valkey:
        condition: service_healthy
      jaeger:
        condition: service_started

  valkey:
    image: valkey/valkey:9-alpine
    command: [valkey-server, --appendonly, "yes"]
    volumes:
      - valkey:/data
    healthcheck:
      test: [CMD, valkey-cli, ping]
      interval: 2s

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    ports:
      - 127.0.0.1:16686:16686 # Web interface
      - 127.0.0.1:4318:4318 # OTLP over HTTP, for the spans of your own clients

volumes:
  valkey:
