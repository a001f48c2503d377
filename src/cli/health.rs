//! `tallybox health`, a probe for images that hold nothing else.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use tokio::time::timeout;
use tonic::transport::Endpoint;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::config::Settings;

const TIME_LIMIT: Duration = Duration::from_secs(3);

pub async fn probe(settings: &Settings, service: String) -> Result<()> {
    let target = match (
        settings.serving.health_listen,
        &settings.serving.unix_socket,
    ) {
        (Some(address), _) => url(address),
        (None, Some(path)) => format!("unix://{}", std::path::absolute(path)?.display()),
        _ if settings.security.tls_cert.is_some() => {
            bail!("with TLS, the probe needs --health-listen or --unix-socket")
        }
        _ => url(settings.serving.listen),
    };
    let ask = async {
        let mut client = HealthClient::new(Endpoint::from_shared(target.clone())?.connect().await?);
        let response = client.check(HealthCheckRequest { service }).await;
        anyhow::Ok(
            response
                .map_err(|status| anyhow!("{}", status.message()))?
                .into_inner()
                .status(),
        )
    };
    let status = timeout(TIME_LIMIT, ask)
        .await
        .unwrap_or_else(|elapsed| Err(elapsed.into()));
    let status = status
        .map_err(|error| anyhow!("cannot get the health of {target}: {}", error.root_cause()))?;
    println!("{}", status.as_str_name());
    ensure!(status == ServingStatus::Serving, "{target} is not serving");
    Ok(())
}

/// A server that listens on every address is reached on loopback.
fn url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    format!("http://{address}")
}
