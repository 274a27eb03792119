//! A client for servers outside Thimble, such as OIDC issuers and the approval webhook.

use std::time::Duration;

/// A client that trusts the system's CAs and those given, and follows no redirect.
pub fn client(extra_ca_pem: Option<&str>) -> anyhow::Result<reqwest::Client> {
    let extra = reqwest::Certificate::from_pem_bundle(extra_ca_pem.unwrap_or_default().as_bytes())?;
    Ok(reqwest::Client::builder()
        .tls_certs_merge(extra)
        .redirect(reqwest::redirect::Policy::none())
        .timeout(Duration::from_secs(10))
        .build()?)
}
