FROM rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --locked --release --bin tallybox \
    && install -s target/release/tallybox /tallybox

# No shell, and no Redis: replicas that each counted alone would be silently wrong.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /tallybox /usr/local/bin/tallybox
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENV TALLYBOX_LISTEN=0.0.0.0:50051 \
    TALLYBOX_LOG_FORMAT=json
EXPOSE 50051
HEALTHCHECK --interval=10s --timeout=5s --start-period=5s CMD ["tallybox", "health"]
ENTRYPOINT ["tallybox"]
