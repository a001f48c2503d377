//! The server's certificate, and the names in its clients'.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use rustls::{
    RootCertStore, ServerConfig, ServerConnection,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use crate::config::Security;

/// `None` if the settings do not ask for TLS.
pub fn load(settings: &Security) -> Result<Option<Arc<ServerConfig>>> {
    let (Some(cert), Some(key)) = (&settings.tls_cert, &settings.tls_key) else {
        return Ok(None);
    };
    let provider = CryptoProvider::get_default()
        .context("no TLS provider is installed")?
        .clone();
    let verifier = match &settings.tls_client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(path) => {
            let mut roots = RootCertStore::empty();
            for root in certificates(path)? {
                roots
                    .add(root)
                    .with_context(|| format!("cannot trust {}", path.display()))?;
            }
            let builder =
                WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone());
            if settings.tls_client_optional {
                builder.allow_unauthenticated()
            } else {
                builder
            }
            .build()?
        }
    };
    let private_key = PrivateKeyDer::from_pem_slice(pem(key)?.as_bytes());
    let private_key = private_key
        .ok()
        .with_context(|| format!("{} holds no unencrypted PEM private key", key.display()))?;
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(certificates(cert)?, private_key);
    let mut config =
        config.with_context(|| format!("cannot use {} with {}", cert.display(), key.display()))?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Some(Arc::new(config)))
}

fn pem(path: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem(path)?.as_bytes()).collect();
    let chain = chain.with_context(|| format!("{} is not valid PEM", path.display()))?;
    ensure!(
        !chain.is_empty(),
        "{} holds no PEM certificate",
        path.display()
    );
    Ok(chain)
}

/// The DNS and URI names in the peer's verified certificate, then its common name.
pub fn certificate_names(connection: &ServerConnection) -> Vec<String> {
    let leaf = connection
        .peer_certificates()
        .and_then(|chain| chain.first());
    let Some((_, certificate)) = leaf.and_then(|leaf| X509Certificate::from_der(leaf).ok()) else {
        return Vec::new();
    };
    let alternatives = certificate.subject_alternative_name().ok().flatten();
    let alternatives = alternatives
        .iter()
        .flat_map(|names| &names.value.general_names)
        .filter_map(|name| match name {
            GeneralName::DNSName(name) | GeneralName::URI(name) => Some(*name),
            _ => None,
        });
    let common = certificate
        .subject()
        .iter_common_name()
        .filter_map(|name| name.as_str().ok());
    alternatives.chain(common).map(String::from).collect()
}
