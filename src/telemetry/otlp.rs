//! The OTLP exporter, set up from the `OTEL_*` variables that its library does not read by itself.

use std::{env, fs};

use anyhow::{Context, Result};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig, WithTonicConfig};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

/// An empty variable counts as unset, as the specification asks.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The values of a variable's list that are among `known`. The specification asks that any other be
/// reported, and then ignored.
pub fn choices(name: &str, known: &[&'static str]) -> Vec<&'static str> {
    let recognise = |value: &str| {
        let choice = known
            .iter()
            .find(|it| it.eq_ignore_ascii_case(value.trim()));
        if choice.is_none() {
            tracing::warn!(
                "ignoring `{value}` in {name}, which takes {}",
                known.join(" or ")
            );
        }
        choice.copied()
    };
    variable(name).map_or_else(Vec::new, |list| {
        list.split(',').filter_map(recognise).collect()
    })
}

fn exporter_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn pem_file(name: &str) -> Result<Option<Vec<u8>>> {
    let read = |path| {
        fs::read(&path).with_context(|| format!("cannot read {path} (OTEL_EXPORTER_OTLP_{name})"))
    };
    exporter_variable(name).map(read).transpose()
}

/// `None` if tracing is off. The gRPC exporter runs on the tokio runtime that this is called from.
pub fn exporter() -> Result<Option<SpanExporter>> {
    let disabled =
        variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let endpoint = exporter_variable("ENDPOINT");
    let exporters = choices("OTEL_TRACES_EXPORTER", &["otlp", "none"]);
    let is_wanted = match exporters.is_empty() {
        true => endpoint.is_some(),
        false => exporters.contains(&"otlp"),
    };
    if disabled || !is_wanted {
        return Ok(None);
    }

    let secure = endpoint.is_some_and(|endpoint| !endpoint.starts_with("http://"));
    let ca = pem_file("CERTIFICATE")?;
    let identity = pem_file("CLIENT_CERTIFICATE")?.zip(pem_file("CLIENT_KEY")?);
    let protocols = [
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL",
        "OTEL_EXPORTER_OTLP_PROTOCOL",
    ];
    let protocols = protocols.map(|name| choices(name, &["grpc", "http/protobuf"]));
    let exporter = match protocols.concat().first() {
        Some(&"grpc") => over_grpc(secure, ca, identity),
        // A blocking HTTP client may not be built on a runtime's thread.
        _ => std::thread::spawn(move || over_http(secure, ca, identity))
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
    };
    exporter
        .map(Some)
        .context("cannot set up the OTLP exporter")
}

type Pem = Vec<u8>;

fn over_grpc(secure: bool, ca: Option<Pem>, identity: Option<(Pem, Pem)>) -> Result<SpanExporter> {
    let builder = SpanExporter::builder().with_tonic();
    if !secure {
        return Ok(builder.build()?);
    }
    let mut tls = match ca {
        Some(ca) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    if let Some((cert, key)) = identity {
        tls = tls.identity(Identity::from_pem(cert, key));
    }
    Ok(builder.with_tls_config(tls).build()?)
}

fn over_http(secure: bool, ca: Option<Pem>, identity: Option<(Pem, Pem)>) -> Result<SpanExporter> {
    let millis = exporter_variable("TIMEOUT").and_then(|text| {
        let report = |_: &_| {
            tracing::warn!("ignoring `{text}` in OTEL_EXPORTER_OTLP_TIMEOUT, which takes a number")
        };
        text.parse().inspect_err(report).ok()
    });
    let timeout = std::time::Duration::from_millis(millis.unwrap_or(10_000));
    let mut client = reqwest::blocking::Client::builder().timeout(timeout);
    if let Some(ca) = ca {
        client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&ca)?);
    } else if !secure {
        // Otherwise the client would insist on system roots that it never uses.
        client = client.tls_certs_only([]);
    }
    if let Some((cert, key)) = identity {
        client = client.identity(reqwest::Identity::from_pem(&[cert, key].join(&b'\n'))?);
    }
    Ok(SpanExporter::builder()
        .with_http()
        .with_http_client(client.build()?)
        .build()?)
}
