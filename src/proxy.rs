//! Reaches the gateway and the API server through the proxy that `HTTPS_PROXY` names.
//!
//! kube's own support for proxies is not used. It sends a local cluster's traffic to the proxy too, and fails on a
//! `NO_PROXY` with a stray comma or on a proxy without a scheme, all of which kubectl accepts.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, anyhow, ensure};
use http::Uri;
use hyper_util::{
    client::{
        legacy::connect::{HttpConnector, proxy::Tunnel},
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioExecutor,
};
use kube::client::ConfigExt;
use tokio::net::TcpStream;
use tower::{BoxError, ServiceBuilder, ServiceExt};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Proxy(Intercept);

/// The value of a variable, by its name in upper or else lower case.
fn variable(name: &str) -> String {
    let read = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    read(name).or_else(|| read(&name.to_ascii_lowercase())).unwrap_or_default()
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
}

impl Proxy {
    /// `None` if the server is reached directly.
    pub fn from_environment(server: &Uri) -> anyhow::Result<Option<Self>> {
        Self::choose(server, &variable("HTTPS_PROXY"), &variable("NO_PROXY"))
    }

    fn choose(server: &Uri, proxy: &str, no_proxy: &str) -> anyhow::Result<Option<Self>> {
        if proxy.is_empty() || server.host().is_some_and(is_loopback) {
            return Ok(None);
        }
        // The matcher knows neither `*.suffix` nor `HOST:PORT`, which Go's programs take.
        let own_port = format!(":{}", server.port_u16().unwrap_or(443));
        let exempt = no_proxy.split(',').map(str::trim).map(|entry| {
            let entry = entry.strip_prefix("*.").unwrap_or(entry);
            entry.strip_suffix(&own_port).unwrap_or(entry)
        });
        let no_proxy = exempt.collect::<Vec<_>>().join(",");
        Self::at(proxy, server, no_proxy).context("HTTPS_PROXY cannot be used")
    }

    /// Errors leave the URL out, since it may hold a password.
    fn at(url: &str, server: &Uri, no_proxy: String) -> anyhow::Result<Option<Self>> {
        let wrong_form = "the proxy must be http://[USER:PASSWORD@]HOST:PORT";
        let matcher = Matcher::builder().https(url.to_owned()).no(no_proxy).build_strict();
        let matcher = matcher.map_err(|_| anyhow!(wrong_form))?;
        let Some(intercept) = matcher.intercept(server) else { return Ok(None) };
        ensure!(intercept.uri().scheme_str() == Some("http"), wrong_form);
        Ok(Some(Self(intercept)))
    }

    fn connector(&self) -> Tunnel<HttpConnector> {
        let mut tcp = HttpConnector::new();
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_nodelay(true);
        let tunnel = Tunnel::new(self.0.uri().clone(), tcp);
        match self.0.basic_auth() {
            Some(authorization) => tunnel.with_auth(authorization.clone()),
            None => tunnel,
        }
    }

    pub async fn connect(&self, server: Uri) -> anyhow::Result<TcpStream> {
        let tunnel = self.connector().oneshot(server).await;
        let advice = || format!("through the proxy {} (list the host in NO_PROXY to go directly)", self.0.uri());
        Ok(tunnel.with_context(advice)?.into_inner())
    }
}

/// A client for the kubeconfig's cluster.
pub async fn kubernetes() -> anyhow::Result<kube::Client> {
    let mut config = kube::Config::infer().await?;
    // kube puts the kubeconfig's `proxy-url` here, or else the variable. Only the variable has exemptions.
    let from_variable = variable("HTTPS_PROXY").parse::<Uri>().ok();
    let proxy = match config.proxy_url.take() {
        None => None,
        Some(url) if Some(&url) == from_variable.as_ref() => Proxy::from_environment(&config.cluster_url)?,
        Some(url) => Proxy::at(&url.to_string(), &config.cluster_url, String::new())
            .context("the kubeconfig's proxy-url cannot be used")?,
    };
    let Some(proxy) = proxy else { return Ok(config.try_into()?) };
    let https = config.rustls_https_connector_with_connector(proxy.connector())?;
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(https));
    Ok(kube::Client::new(service, config.default_namespace))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proxy_is_used_for_all_but_loopback_and_what_no_proxy_lists() {
        let proxy = "http://me:secret@proxy.test:3128";
        let proxied = Ok(Some("http://proxy.test:3128/"));
        let wrong = Err("HTTPS_PROXY cannot be used: the proxy must be http://[USER:PASSWORD@]HOST:PORT");
        for (server, proxy, no_proxy, expected) in [
            ("api.corp.test", "", "", Ok(None)),
            ("api.corp.test", proxy, "", proxied),
            ("api.corp.test", "proxy.test:3128", "other.test", proxied),
            ("127.0.0.1:6443", proxy, "", Ok(None)),
            ("[::1]:6443", proxy, "", Ok(None)),
            ("localhost", "no url", "", Ok(None)),
            ("api.corp.test", proxy, ",corp.test,", Ok(None)),
            ("api.corp.test", proxy, "a.test, *.corp.test", Ok(None)),
            ("api.corp.test:6443", proxy, "api.corp.test:6443", Ok(None)),
            ("api.corp.test:6443", proxy, "api.corp.test:443", proxied),
            ("10.1.2.3", proxy, "10.0.0.0/8", Ok(None)),
            ("10.1.2.3", proxy, "*", Ok(None)),
            ("api.corp.test", "socks5://me:secret@proxy.test", "", wrong),
            ("api.corp.test", "socks5://proxy.test", "corp.test", Ok(None)),
            ("api.corp.test", "no url", "", wrong),
        ] {
            let chosen = Proxy::choose(&format!("https://{server}").parse().unwrap(), proxy, no_proxy);
            let chosen = chosen.map(|found| found.map(|proxy| proxy.0.uri().to_string()));
            let expected = expected.map(|url| url.map(String::from)).map_err(String::from);
            assert_eq!(chosen.map_err(|error| format!("{error:#}")), expected, "{server} {proxy} {no_proxy}");
        }
    }
}
