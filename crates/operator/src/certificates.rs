//! Makes and renews the certificates and keys of every part. Their Secrets have no owner, so upgrades and uninstalls
//! keep them.
//!
//! There are three certificate authorities: `internal` for calls between Thimble's parts, `public` for the gateway's
//! serving certificate, and `egress` for the certificates that the proxy shows to sandboxes.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;
use thimble_model::{
    install::{CA_CONFIG_MAP, TRUST_CONFIG_MAP, key, secret},
    names::short_hash,
};
use thimble_policy::Span;
use thimble_proto::{pod, transport::Part};
use thimble_runtime::{
    cluster::{Install, Kubernetes, SecretData},
    metrics,
    pki::{Authority, Pair},
};

const AUTHORITY_LIFETIME: Duration = Duration::from_hours(10 * 365 * 24);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(20);
/// An annotation with a hash of what the Secret was made from. The Secret is made again when that changes.
const MADE_FROM: &str = "thimble.dev/made-from";
const EXPIRES: &str = "thimble.dev/expires-at";
const AUTHORITIES: [&str; 3] = ["internal", "public", "egress"];

#[derive(Clone, clap::Args)]
#[group(id = "certificates")]
pub struct Settings {
    /// More names and addresses for the gateway's certificate
    #[arg(long, value_delimiter = ',')]
    extra_names: Vec<String>,
    /// Certificates are renewed after two thirds of this
    #[arg(long, default_value = "90d")]
    certificate_lifetime: Span,
    /// The Secret with the gateway's certificate, if something else provides it
    #[arg(long)]
    serving_secret: Option<String>,
}

pub struct Certificates {
    kubernetes: Kubernetes,
    install: Install,
    settings: Settings,
}

impl Certificates {
    pub fn new(kubernetes: Kubernetes, install: Install, settings: Settings) -> Self {
        Self { kubernetes, install, settings }
    }

    pub async fn keep_renewing(self) {
        let interval = (self.settings.certificate_lifetime.get() / 12).min(MAX_CHECK_INTERVAL);
        loop {
            tokio::time::sleep(interval).await;
            if let Err(error) = self.ensure().await {
                tracing::warn!(error = format!("{error:#}"), "cannot renew certificates");
            }
        }
    }

    /// Writes each Secret and ConfigMap that is missing, out of date or due for renewal.
    pub async fn ensure(&self) -> anyhow::Result<()> {
        let mut secrets = Secrets {
            kubernetes: &self.kubernetes,
            api: Api::namespaced(self.kubernetes.client().clone(), &self.install.namespace),
            first_expiry: Timestamp::MAX,
        };
        secrets.ensure(secret::KEYS, "", None, |_| Ok(make_keys())).await?;
        let authorities = secrets.ensure(secret::AUTHORITIES, "", Some(AUTHORITY_LIFETIME), make_authorities).await?;
        let require = |name| authority(&authorities, name).context("an authority is missing");
        let internal = require("internal")?;
        let public = require("public")?;
        let egress = require("egress")?;

        let lifetime = self.settings.certificate_lifetime.get();
        // Only the proxy gets the egress authority's key.
        let egress_authority = [(key::EGRESS_CA, &egress.certificate), (key::EGRESS_CA_PRIVATE, &egress.key)];
        secrets.issue(secret::OPERATOR, &internal, &[Part::Operator.name().into()], lifetime, &[]).await?;
        secrets.issue(secret::GATEWAY, &internal, &[Part::Gateway.name().into()], lifetime, &[]).await?;
        secrets.issue(secret::EGRESS, &internal, &[Part::Egress.name().into()], lifetime, &egress_authority).await?;

        let serving_ca = self.ensure_serving_certificate(&mut secrets, &public).await?;
        let server_name = self.server_name();
        let for_clients = [(key::CA, serving_ca.as_str()), (key::SERVER_NAME, server_name.as_str())];
        publish(&self.kubernetes, &self.install.namespace, CA_CONFIG_MAP, &for_clients).await?;

        let for_sandboxes =
            [(pod::INTERNAL_CA, internal.certificate.as_str()), (pod::EGRESS_CA, egress.certificate.as_str())];
        for namespace in &self.install.sandbox_namespaces {
            publish(&self.kubernetes, namespace, TRUST_CONFIG_MAP, &for_sandboxes).await?;
        }
        metrics::CERTIFICATE_EXPIRY.set(secrets.first_expiry.as_duration().as_secs_f64());
        Ok(())
    }

    /// Issues the gateway's certificate, unless something else provides it. Returns the CA that clients must trust,
    /// which is empty if a provided Secret has none.
    async fn ensure_serving_certificate(&self, secrets: &mut Secrets<'_>, public: &Pair) -> anyhow::Result<String> {
        if let Some(name) = &self.settings.serving_secret {
            let provided = self.kubernetes.call(secrets.api.get_opt(name)).await?;
            let ca = provided.and_then(|secret| SecretData::from(secret).0.remove(key::CA));
            return Ok(String::from_utf8(ca.unwrap_or_default())?);
        }
        let names = serving_names(&self.install, &self.settings);
        secrets.issue(secret::SERVING, public, &names, self.settings.certificate_lifetime.get(), &[]).await?;
        Ok(public.certificate.clone())
    }

    /// The name that clients must expect in the gateway's certificate. A provided one may lack the Service's names.
    fn server_name(&self) -> String {
        match self.settings.extra_names.first() {
            Some(name) if self.settings.serving_secret.is_some() => name.clone(),
            _ => serving_names(&self.install, &self.settings).swap_remove(0),
        }
    }
}

fn serving_names(install: &Install, settings: &Settings) -> Vec<String> {
    let service = format!("thimble-gateway.{}", install.namespace);
    let usual = [
        format!("{service}.svc"),
        format!("{service}.svc.cluster.local"),
        service,
        "thimble-gateway".into(),
        "localhost".into(),
        "127.0.0.1".into(),
    ];
    usual.into_iter().chain(settings.extra_names.iter().map(|name| name.to_ascii_lowercase())).collect()
}

fn authority(secret: &SecretData, name: &str) -> Option<Pair> {
    secret.pair(&format!("{name}.crt"), &format!("{name}.key"))
}

type Data = BTreeMap<String, Vec<u8>>;

fn make_keys() -> Data {
    let mut data = Data::new();
    for name in [key::TOKENS, key::AUDIT] {
        data.insert(name.into(), rand::random::<[u8; 32]>().into());
    }
    data
}

/// A renewed authority keeps its key, so that the certificates it has signed stay valid.
fn make_authorities(old: &SecretData) -> anyhow::Result<Data> {
    let mut data = Data::new();
    for name in AUTHORITIES {
        let old_key = authority(old, name).map(|pair| pair.key);
        let pair = Authority::create(&format!("Thimble {name} CA"), old_key.as_deref(), AUTHORITY_LIFETIME)?;
        data.insert(format!("{name}.crt"), pair.certificate.into());
        data.insert(format!("{name}.key"), pair.key.into());
    }
    Ok(data)
}

struct Secrets<'a> {
    kubernetes: &'a Kubernetes,
    api: Api<Secret>,
    /// The earliest expiry among the Secrets that have been ensured so far.
    first_expiry: Timestamp,
}

impl Secrets<'_> {
    /// Ensures a Secret with a certificate for `names`, its key, its CA's certificate and the `extra` entries.
    async fn issue(
        &mut self,
        name: &str,
        ca: &Pair,
        names: &[String],
        lifetime: Duration,
        extra: &[(&str, &String)],
    ) -> anyhow::Result<()> {
        let settings = [ca.certificate.clone(), format!("{lifetime:?}")];
        let extra_values = extra.iter().map(|(_, value)| *value);
        let made_from = short_hash(names.iter().chain(&settings).chain(extra_values));
        let make = |_: &SecretData| {
            let pair = Authority::load(ca)?.issue(names, lifetime)?;
            let own = [(key::CERTIFICATE, &pair.certificate), (key::PRIVATE, &pair.key), (key::CA, &ca.certificate)];
            Ok(own.iter().chain(extra).map(|&(key, value)| (key.into(), value.clone().into())).collect())
        };
        self.ensure(name, &made_from, Some(lifetime), make).await.map(drop)
    }

    /// Returns the Secret's data, first replacing it with what `make` gives for the old data if that is needed. The
    /// write has a precondition, so that two operators cannot each make an authority.
    async fn ensure(
        &mut self,
        name: &str,
        made_from: &str,
        lifetime: Option<Duration>,
        make: impl FnOnce(&SecretData) -> anyhow::Result<Data>,
    ) -> anyhow::Result<SecretData> {
        let mut secret = self.kubernetes.call(self.api.get_opt(name)).await?.unwrap_or_default();
        let mut expires = expiry(&secret);
        if needs_writing(&secret, made_from, lifetime, Timestamp::now()) {
            tracing::info!(name, "writing a Secret");
            let data = make(&secret.clone().into())?;
            expires = lifetime.map_or(Timestamp::MAX, |lifetime| Timestamp::now() + lifetime);
            secret.data = Some(data.into_iter().map(|(key, value)| (key, ByteString(value))).collect());
            secret.annotations_mut().insert(MADE_FROM.into(), made_from.into());
            secret.annotations_mut().insert(EXPIRES.into(), expires.to_string());
            let exists = secret.metadata.name.is_some();
            secret.metadata.name = Some(name.into());
            let params = PostParams::default();
            if exists {
                self.kubernetes.call(self.api.replace(name, &params, &secret)).await?;
            } else {
                self.kubernetes.call(self.api.create(&params, &secret)).await?;
            }
        }
        if lifetime.is_some() {
            self.first_expiry = self.first_expiry.min(expires);
        }
        Ok(secret.into())
    }
}

/// A Secret that does not say when it expires counts as expired.
fn expiry(secret: &Secret) -> Timestamp {
    secret.annotations().get(EXPIRES).and_then(|time| time.parse().ok()).unwrap_or(Timestamp::MIN)
}

/// A Secret without a lifetime is never renewed.
fn needs_writing(secret: &Secret, made_from: &str, lifetime: Option<Duration>, now: Timestamp) -> bool {
    let is_due = lifetime.is_some_and(|lifetime| now + lifetime / 3 > expiry(secret));
    let is_outdated = secret.annotations().get(MADE_FROM).map_or("", String::as_str) != made_from;
    is_due || is_outdated || secret.data.is_none()
}

/// Applies a ConfigMap, unless it has this data already.
async fn publish(kubernetes: &Kubernetes, namespace: &str, name: &str, data: &[(&str, &str)]) -> anyhow::Result<()> {
    let api = Api::<ConfigMap>::namespaced(kubernetes.client().clone(), namespace);
    let data: BTreeMap<String, String> = data.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    let found = kubernetes.call(api.get_opt(name)).await?;
    if found.and_then(|found| found.data).as_ref() != Some(&data) {
        let wanted = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data});
        kubernetes.call(api.patch(name, &PatchParams::apply("thimble").force(), &Patch::Apply(wanted))).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_written_when_it_is_missing_outdated_or_two_thirds_through_its_life() {
        let days = |count: u64| Duration::from_hours(24 * count);
        let issued_at = Timestamp::UNIX_EPOCH;
        let missing = Secret::default();
        let mut issued = Secret { data: Some(BTreeMap::new()), ..Secret::default() };
        issued.annotations_mut().insert(MADE_FROM.into(), "inputs".into());
        issued.annotations_mut().insert(EXPIRES.into(), (issued_at + days(90)).to_string());
        for (secret, made_from, lifetime, day, expected) in [
            (&missing, "", None, 0, true),
            (&issued, "inputs", Some(days(90)), 60, false),
            (&issued, "inputs", Some(days(90)), 61, true),
            (&issued, "other inputs", Some(days(90)), 0, true),
            (&issued, "inputs", None, 1000, false),
        ] {
            let now = issued_at + days(day);
            assert_eq!(needs_writing(secret, made_from, lifetime, now), expected, "{made_from} on day {day}");
        }
    }
}
