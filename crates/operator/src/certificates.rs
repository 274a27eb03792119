//! Makes and renews the certificates and keys of every part. They have no owner, so upgrades and uninstalls keep them.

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
/// A hash of what the Secret was made from. It is made again when that changes.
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

pub async fn keep_fresh(kubernetes: Kubernetes, install: Install, settings: Settings) {
    loop {
        tokio::time::sleep((settings.certificate_lifetime.get() / 12).min(Duration::from_secs(20))).await;
        if let Err(error) = ensure(&kubernetes, &install, &settings).await {
            tracing::warn!(error = format!("{error:#}"), "cannot renew certificates");
        }
    }
}

pub async fn ensure(kubernetes: &Kubernetes, install: &Install, settings: &Settings) -> anyhow::Result<()> {
    let mut secrets = Secrets {
        kubernetes,
        api: Api::namespaced(kubernetes.client().clone(), &install.namespace),
        first_expiry: Timestamp::MAX,
    };
    secrets
        .ensure(secret::KEYS, "", None, |_| {
            Ok([key::TOKENS, key::AUDIT].map(|name| (name.into(), rand::random::<[u8; 32]>().into())).into())
        })
        .await?;
    let authorities = secrets.ensure(secret::AUTHORITIES, "", Some(AUTHORITY_LIFETIME), make_authorities).await?;
    let [internal, public, egress] =
        AUTHORITIES.map(|name| authority(&authorities, name).context("an authority is missing"));
    let (internal, public, egress) = (internal?, public?, egress?);

    let lifetime = settings.certificate_lifetime.get();
    for (name, part) in
        [(secret::OPERATOR, Part::Operator), (secret::GATEWAY, Part::Gateway), (secret::EGRESS, Part::Egress)]
    {
        let extra = [(key::EGRESS_CA, &egress.certificate), (key::EGRESS_CA_PRIVATE, &egress.key)];
        secrets
            .issue(name, &internal, &[part.name().into()], lifetime, if part == Part::Egress { &extra } else { &[] })
            .await?;
    }
    let client_ca = if let Some(name) = &settings.serving_secret {
        kubernetes.call(secrets.api.get_opt(name)).await?.and_then(|secret| SecretData::from(secret).0.remove(key::CA))
    } else {
        secrets.issue(secret::SERVING, &public, &serving_names(install, settings), lifetime, &[]).await?;
        Some(public.certificate.into_bytes())
    };
    let own_name = settings.extra_names.first().filter(|_| settings.serving_secret.is_some()).cloned();
    let (client_ca, name) = (
        String::from_utf8(client_ca.unwrap_or_default())?,
        own_name.unwrap_or_else(|| serving_names(install, settings).swap_remove(0)),
    );
    publish(kubernetes, &install.namespace, CA_CONFIG_MAP, &[(key::CA, &client_ca), (key::SERVER_NAME, &name)]).await?;
    for namespace in &install.sandbox_namespaces {
        let trust = [(pod::INTERNAL_CA, internal.certificate.as_str()), (pod::EGRESS_CA, &egress.certificate)];
        publish(kubernetes, namespace, TRUST_CONFIG_MAP, &trust).await?;
    }
    metrics::CERTIFICATE_EXPIRY.set(secrets.first_expiry.as_duration().as_secs_f64());
    Ok(())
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

fn make_authorities(old: &SecretData) -> anyhow::Result<Data> {
    let mut data = Data::new();
    for name in AUTHORITIES {
        let old_key = authority(old, name).map(|pair| pair.key);
        let pair = Authority::create(&format!("Thimble {name} CA"), old_key.as_deref(), AUTHORITY_LIFETIME)?;
        data.extend([(format!("{name}.crt"), pair.certificate.into()), (format!("{name}.key"), pair.key.into())]);
    }
    Ok(data)
}

struct Secrets<'a> {
    kubernetes: &'a Kubernetes,
    api: Api<Secret>,
    first_expiry: Timestamp,
}

impl Secrets<'_> {
    async fn issue(
        &mut self,
        name: &str,
        ca: &Pair,
        names: &[String],
        lifetime: Duration,
        extra: &[(&str, &String)],
    ) -> anyhow::Result<()> {
        let settings = [ca.certificate.clone(), format!("{lifetime:?}")];
        let made_from = short_hash(names.iter().chain(&settings).chain(extra.iter().map(|(_, value)| *value)));
        let make = |_: &SecretData| {
            let pair = Authority::load(ca)?.issue(names, lifetime)?;
            let own = [(key::CERTIFICATE, &pair.certificate), (key::PRIVATE, &pair.key), (key::CA, &ca.certificate)];
            Ok(own.iter().chain(extra).map(|&(key, value)| (key.into(), value.clone().into())).collect())
        };
        self.ensure(name, &made_from, Some(lifetime), make).await.map(drop)
    }

    /// Writes with a precondition, so that two operators cannot each make an authority.
    async fn ensure(
        &mut self,
        name: &str,
        made_from: &str,
        lifetime: Option<Duration>,
        make: impl FnOnce(&SecretData) -> anyhow::Result<Data>,
    ) -> anyhow::Result<SecretData> {
        let mut secret = self.kubernetes.call(self.api.get_opt(name)).await?.unwrap_or_default();
        let mut expires =
            secret.annotations().get(EXPIRES).and_then(|time| time.parse().ok()).unwrap_or(Timestamp::MIN);
        let is_due = lifetime.is_some_and(|lifetime| Timestamp::now() + lifetime / 3 > expires);
        if is_due
            || secret.data.is_none()
            || secret.annotations().get(MADE_FROM).map_or("", String::as_str) != made_from
        {
            tracing::info!(name, "writing a Secret");
            let data = make(&secret.clone().into())?;
            expires = lifetime.map_or(Timestamp::MAX, |lifetime| Timestamp::now() + lifetime);
            secret.data = Some(data.into_iter().map(|(key, value)| (key, ByteString(value))).collect());
            secret
                .annotations_mut()
                .extend([(MADE_FROM.into(), made_from.into()), (EXPIRES.into(), expires.to_string())]);
            let params = PostParams::default();
            match secret.metadata.name.replace(name.into()) {
                Some(_) => self.kubernetes.call(self.api.replace(name, &params, &secret)).await?,
                None => self.kubernetes.call(self.api.create(&params, &secret)).await?,
            };
        }
        if lifetime.is_some() {
            self.first_expiry = self.first_expiry.min(expires);
        }
        Ok(secret.into())
    }
}

async fn publish(kubernetes: &Kubernetes, namespace: &str, name: &str, data: &[(&str, &str)]) -> anyhow::Result<()> {
    let api = Api::<ConfigMap>::namespaced(kubernetes.client().clone(), namespace);
    let data: BTreeMap<String, String> = data.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    if kubernetes.call(api.get_opt(name)).await?.and_then(|found| found.data).as_ref() != Some(&data) {
        let wanted = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data});
        kubernetes.call(api.patch(name, &PatchParams::apply("thimble").force(), &Patch::Apply(wanted))).await?;
    }
    Ok(())
}
