//! The entries of `oidc.issuers`, and which of them admit a token.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, ensure};
use futures::FutureExt;
use serde::Deserialize;
use serde_json::Value;
use thimble_proto::{Reason, Result};

use super::{
    Principal, claims,
    jwt::{AUDIENCE, header, validate},
    key_set::KeySet,
    unauthenticated,
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Settings {
    name: String,
    url: String,
    audience: Option<Audience>,
    audience_claim: Option<String>,
    groups_claim: Option<String>,
    #[serde(default)]
    jwks_url: String,
    /// More CAs to trust, in PEM.
    #[serde(default)]
    ca: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "audience must be a text or a list of texts")]
enum Audience {
    One(String),
    Any(Vec<String>),
}

struct Entry {
    name: String,
    url: String,
    audiences: Vec<String>,
    audience_claim: String,
    groups_claim: String,
    keys: Arc<KeySet>,
}

/// An entry that admits a token, and the token's groups as that entry reads them.
#[derive(Debug, PartialEq)]
pub struct Admitted {
    pub issuer: String,
    pub groups: Vec<String>,
}

pub struct Issuers(Vec<Entry>);

impl Issuers {
    pub fn parse(json: &str) -> anyhow::Result<Self> {
        let all: Vec<Settings> = serde_json::from_str(json).context("oidc.issuers")?;
        // Entries that differ only in their claims share their keys, so that the issuer is asked no more often.
        let mut key_sets = HashMap::<_, Arc<KeySet>>::new();
        let mut entries = Vec::new();
        for (index, settings) in all.into_iter().enumerate() {
            let field = || format!("oidc.issuers[{index}]");
            let source = (settings.url.clone(), settings.jwks_url.clone(), settings.ca.clone());
            let keys = match key_sets.get(&source) {
                Some(keys) => keys.clone(),
                None => Arc::new(key_set(&settings).with_context(field)?),
            };
            key_sets.insert(source, keys.clone());
            entries.push(Entry::new(settings, keys).with_context(field)?);
        }
        Ok(Self(entries))
    }

    /// `None` if the token is from none of these issuers. `claims` are the token's, not yet verified.
    pub async fn check(&self, token: &str, claims: &Value) -> Option<Result<Principal>> {
        let entries: Vec<_> = self.0.iter().filter(|entry| claims["iss"] == entry.url).collect();
        let first = entries.first()?;
        let mut admitted = Vec::new();
        let mut refusal = None;
        for entry in entries.iter().filter(|entry| entry.is_audience_of(claims)) {
            match entry.verify(token).await {
                Ok(()) => admitted.push(entry.admit(claims)),
                Err(failure) => refusal = refusal.or(Some(failure)),
            }
        }
        if !admitted.is_empty() {
            return Some(Ok(Principal::Oidc { first_name: first.name.clone(), admitted, claims: claims.clone() }));
        }
        if refusal.is_none() {
            // Only a token that the issuer signed is told which audiences there are.
            refusal = first.verify(token).await.err();
        }
        Some(Err(refusal.unwrap_or_else(|| unauthenticated(why_no_audience_fits(&entries, claims)))))
    }
}

impl Entry {
    fn new(settings: Settings, keys: Arc<KeySet>) -> anyhow::Result<Self> {
        let audiences = match settings.audience {
            None => vec![AUDIENCE.to_owned()],
            Some(Audience::One(audience)) => vec![audience],
            Some(Audience::Any(audiences)) => audiences,
        };
        ensure!(!audiences.is_empty() && !audiences.contains(&String::new()), "audience is empty");
        Ok(Self {
            name: settings.name,
            url: settings.url,
            audiences,
            audience_claim: settings.audience_claim.unwrap_or_else(|| "aud".into()),
            groups_claim: settings.groups_claim.unwrap_or_else(|| "groups".into()),
            keys,
        })
    }

    fn is_audience_of(&self, claims: &Value) -> bool {
        claims::values(claims, &self.audience_claim).any(|given| self.audiences.iter().any(|own| *own == given))
    }

    fn admit(&self, claims: &Value) -> Admitted {
        Admitted {
            issuer: self.name.clone(),
            groups: claims::values(claims, &self.groups_claim).map(String::from).collect(),
        }
    }

    async fn verify(&self, token: &str) -> Result<()> {
        let (algorithm, key_id) = header(token)?;
        let keys = self.keys.find(key_id.as_deref()).await;
        let keys = keys.ok_or_else(|| {
            Reason::ClusterUnavailable.because(format!("The issuer {} cannot be reached. Try again.", self.name))
        })?;
        if keys.is_empty() {
            return Err(unauthenticated("its issuer has no such key"));
        }
        validate(token, algorithm, &keys)
    }
}

fn why_no_audience_fits(entries: &[&Entry], claims: &Value) -> String {
    let mut expected = Vec::new();
    let mut missing = Vec::new();
    for entry in entries {
        if claims::values(claims, &entry.audience_claim).next().is_some() {
            expected.extend(entry.audiences.iter().map(String::as_str));
        } else if !missing.contains(&entry.audience_claim) {
            missing.push(entry.audience_claim.clone());
        }
    }
    if expected.is_empty() {
        format!("it has no {} claim", missing.join(" or "))
    } else {
        format!("its audience is not {}", expected.join(" or "))
    }
}

fn key_set(settings: &Settings) -> anyhow::Result<KeySet> {
    let jwks_url = settings.jwks_url.clone();
    ensure!(jwks_url.is_empty() || jwks_url.starts_with("https://"), "jwksUrl must begin with https://");
    let http = thimble_runtime::https::client(Some(&settings.ca)).context("ca")?;
    let issuer = settings.url.clone();
    Ok(KeySet::new(Box::new(move || fetch_keys(http.clone(), issuer.clone(), jwks_url.clone()).boxed())))
}

async fn fetch_keys(http: reqwest::Client, issuer: String, jwks_url: String) -> anyhow::Result<Value> {
    let get = async |url: &str| anyhow::Ok(http.get(url).send().await?.error_for_status()?.json::<Value>().await?);
    if !jwks_url.is_empty() {
        let keys = get(&jwks_url).await?;
        ensure!(keys["keys"].is_array(), "{jwks_url} is not a key set");
        return Ok(keys);
    }
    let discovery = get(&format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'))).await?;
    ensure!(discovery["issuer"] == issuer, "{issuer} calls itself {}", discovery["issuer"]);
    let url = discovery["jwks_uri"].as_str().filter(|url| url.starts_with("https://"));
    get(url.context("the issuer has no https jwks_uri")?).await
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_token_is_for_each_entry_whose_audience_it_has() {
        let url = "https://login.test";
        let settings = json!([
            {"name": "plain", "url": url},
            {"name": "apps", "url": url, "audience": ["web", "cli"]},
            {"name": "machines", "url": url, "audience": "batch", "audienceClaim": "client_id"},
        ]);
        let issuers = Issuers::parse(&settings.to_string()).unwrap();
        let entries: Vec<_> = issuers.0.iter().collect();
        for (claims, expected) in [
            (json!({"aud": "thimble"}), "plain"),
            (json!({"aud": "cli"}), "apps"),
            (json!({"aud": ["other", "web", "thimble"]}), "plain, apps"),
            (json!({"client_id": "batch"}), "machines"),
            (json!({"aud": "batch"}), "its audience is not thimble or web or cli"),
            (json!({"client_id": "thimble"}), "its audience is not batch"),
            (json!({}), "it has no aud or client_id claim"),
        ] {
            let fitting = entries.iter().filter(|entry| entry.is_audience_of(&claims));
            let names: Vec<_> = fitting.map(|entry| entry.name.as_str()).collect();
            let found = if names.is_empty() { why_no_audience_fits(&entries, &claims) } else { names.join(", ") };
            assert_eq!(found, expected, "{claims}");
        }
    }

    #[test]
    fn a_bad_entry_is_named() {
        for (field, expected) in [
            (r#""audience": []"#, "oidc.issuers[0]: audience is empty"),
            (r#""audience": """#, "oidc.issuers[0]: audience is empty"),
            (r#""audience": 1"#, "oidc.issuers: audience must be a text or a list of texts"),
            (r#""jwksUrl": "http://keys.test""#, "oidc.issuers[0]: jwksUrl must begin with https://"),
        ] {
            let error = Issuers::parse(&format!(r#"[{{"name": "a", "url": "https://a.test", {field}}}]"#)).err();
            let error = format!("{:#}", error.unwrap());
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
