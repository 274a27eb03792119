//! Where a sandbox may connect to.

use std::{borrow::Cow, collections::BTreeMap, str::FromStr};

use ipnet::IpNet;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::names::{Host, Id, ObjectName};

/// Has one of `cidrs`, `pods` and `hosts`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "[has(self.cidrs), has(self.pods), has(self.hosts)].exists_one(given, given)",
        "message": "give exactly one of cidrs, pods and hosts",
    },
    {"rule": "!has(self.hosts) || !has(self.names)", "message": "names go with cidrs or pods"},
    {"rule": "has(self.hosts) || !has(self.methods) && !has(self.paths)", "message": "methods and paths go with hosts"},
]))]
pub struct EgressRule {
    /// Address ranges, reached directly. A range that is wider than a private, link-local or cluster range leaves
    /// that one out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64))]
    pub cidrs: Vec<Cidr>,
    /// Pods of this cluster, reached directly.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pods: Option<PodPeer>,
    /// Host names, exact or `*.suffix`, reached through the egress proxy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 256))]
    pub hosts: Vec<Host>,
    /// TCP ports. Omitted: 80 and 443 for `hosts`, and every port and protocol otherwise. A session's rule that omits
    /// them gets those of the template's rule.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<i32>", length(min = 1, max = 64), inner(range(min = 1, max = 65535)))]
    pub ports: Vec<u16>,
    /// The names that the sandbox may resolve for `cidrs` or `pods`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64))]
    pub names: Vec<Host>,
    /// Allow only these HTTP methods. The proxy then ends TLS for these hosts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 16), inner(length(max = 16), pattern("^[A-Za-z]+$")))]
    pub methods: Vec<String>,
    /// Allow only these URL paths: `*` matches within a segment and `**` across them. The proxy then ends TLS.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64), inner(length(max = 512), pattern("^/[^?#]*$")))]
    pub paths: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodPeer {
    pub namespace: ObjectName,
    /// Omitted: every pod of the namespace.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 16))]
    pub labels: BTreeMap<String, String>,
}

/// An egress rule, with what only a template may say.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateRule {
    #[serde(flatten)]
    pub rule: EgressRule,
    /// Added by the proxy to each HTTPS request that a `hosts` rule allows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credential: Option<Credential>,
    /// Private or cluster ranges that the names of a `hosts` rule may resolve to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 16))]
    pub allow_ranges: Vec<Cidr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.secret) != has(self.slot)", "message": "give exactly one of secret and slot"},
    {"rule": "has(self.header) == (self.scheme == 'custom')", "message": "header goes with scheme: custom"},
    {"rule": "has(self.username) == (self.scheme == 'basic')", "message": "username goes with scheme: basic"},
    {"rule": "has(self.secret) || !has(self.key)", "message": "key goes with secret"},
]))]
pub struct Credential {
    /// A Secret in this namespace. `{tenant}` in the name stands for the tenant's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub secret: Option<String>,
    /// The Secret's key. Default: token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub key: Option<String>,
    /// A slot that the backend fills for each session, with `SetCredential`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slot: Option<Id>,
    /// `bearer` and `basic` set Authorization; `custom` sets `header` to the bare value.
    #[serde(default)]
    pub scheme: Scheme,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256))]
    pub username: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64), pattern("^[A-Za-z0-9-]+$"))]
    pub header: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    #[default]
    Bearer,
    Basic,
    Custom,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cidr(pub IpNet);

#[derive(Debug, thiserror::Error)]
#[error("must be a range such as 203.0.113.0/24, or 203.0.113.7/32 for one address")]
pub struct CidrError;

impl FromStr for Cidr {
    type Err = CidrError;

    fn from_str(text: &str) -> Result<Self, CidrError> {
        text.parse().map(Self).map_err(|_| CidrError)
    }
}

impl JsonSchema for Cidr {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Cidr".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": 49,
            "x-kubernetes-validations": [{"rule": "isCIDR(self)", "message": CidrError.to_string()}],
        })
    }
}
