FROM rust:1.95-slim-trixie AS build
WORKDIR /src
COPY . .
# The image's defaults are built in, because as variables they would outrank a settings file.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    TALLYBOX_BUILD_LISTEN=0.0.0.0:50051 TALLYBOX_BUILD_LOG_FORMAT=json \
    cargo build --locked --release --bin tallybox \
    && install -s target/release/tallybox /tallybox

# No shell, and no Redis: replicas that each counted alone would be silently wrong.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /tallybox /usr/local/bin/tallybox
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 50051
HEALTHCHECK --interval=10s --timeout=5s --start-period=5s CMD ["tallybox", "health"]
ENTRYPOINT ["tallybox"]
