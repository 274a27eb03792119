//! Reads the parts of a request that become a session's spec.

use std::collections::BTreeMap;

use thimble_model::resources::{EgressRule, Env, PodPeer, Resources, SandboxSessionSpec};
use thimble_proto::{
    Refusal, Result,
    v1::{self, OpenSessionRequest},
};

use crate::{
    auth::Member,
    fields::{at_most, invalid, parse, parse_all, parse_given, parse_thread},
};

const MAX_VARIABLES: usize = 256;
const MAX_VALUE: usize = 32 << 10;
const MAX_ENV: usize = 256 << 10;

pub fn spec_of(member: &Member, request: &OpenSessionRequest) -> Result<SandboxSessionSpec> {
    let resources = request.resources.clone().unwrap_or_default();
    at_most("restrict", request.restrict.len(), 16, "policies")?;
    Ok(SandboxSessionSpec {
        tenant: member.tenant.clone(),
        thread: parse_thread(&request.thread)?,
        template: parse_given("template", &request.template)?,
        ttl: parse_given("ttl", &request.ttl)?,
        idle_timeout: parse_given("idle_timeout", &request.idle_timeout)?,
        resources: Resources {
            cpu: parse_given("resources.cpu", &resources.cpu)?,
            memory: parse_given("resources.memory", &resources.memory)?,
            disk: parse_given("resources.disk", &resources.disk)?,
            processes: Some(resources.processes).filter(|&count| count > 0),
        },
        env: env_of(&request.env)?,
        egress: request.egress.as_ref().map(egress_of).transpose()?,
        restrict: parse_all("restrict", &request.restrict)?,
        suspended: false,
        snapshot: parse_given("snapshot", &request.snapshot)?,
    })
}

pub fn env_of(env: &BTreeMap<String, String>) -> Result<Env> {
    at_most("env", env.len(), MAX_VARIABLES, "variables")?;
    at_most("env", env.values().map(String::len).sum(), MAX_ENV, "bytes in all")?;
    let variable = |(name, value): (&String, &String)| {
        let field = format!("env[{:?}]", thimble_model::text::clip(name, 64));
        at_most(&field, value.len(), MAX_VALUE, "bytes")?;
        if value.contains('\0') {
            Err(invalid(&field, "must not hold a NUL"))
        } else {
            Ok((parse(&format!("the name of {field}"), name)?, value.clone()))
        }
    };
    env.iter().map(variable).collect()
}

pub fn egress_of(egress: &v1::Egress) -> Result<Vec<EgressRule>> {
    at_most("egress", egress.rules.len(), 64, "rules")?;
    let rule = |(index, rule): (usize, &v1::EgressRule)| {
        let field = |name: &str| format!("egress[{index}].{name}");
        let kinds_given = [!rule.cidrs.is_empty(), rule.pods.is_some(), !rule.hosts.is_empty()];
        if kinds_given.iter().filter(|&&is_given| is_given).count() != 1 {
            return Err(invalid(&format!("egress[{index}]"), "give exactly one of cidrs, pods and hosts"));
        }
        let lengths = [
            rule.cidrs.len(),
            rule.hosts.len(),
            rule.ports.len(),
            rule.names.len(),
            rule.methods.len(),
            rule.paths.len(),
        ];
        at_most(&format!("egress[{index}]"), lengths.iter().sum(), 512, "entries")?;
        rule.paths.iter().try_for_each(|path| at_most(&field("paths"), path.len(), 512, "bytes each"))?;
        let pods = |pods: &v1::egress_rule::Pods| {
            Ok::<_, Refusal>(PodPeer {
                namespace: parse(&field("pods.namespace"), &pods.namespace)?,
                labels: pods.labels.clone(),
            })
        };
        Ok(EgressRule {
            cidrs: parse_all(&field("cidrs"), &rule.cidrs)?,
            pods: rule.pods.as_ref().map(pods).transpose()?,
            hosts: parse_all(&field("hosts"), &rule.hosts)?,
            ports: rule.ports.iter().map(|&port| port_of(&field("ports"), port)).collect::<Result<_, _>>()?,
            names: parse_all(&field("names"), &rule.names)?,
            methods: rule.methods.clone(),
            paths: rule.paths.clone(),
        })
    };
    egress.rules.iter().enumerate().map(rule).collect()
}

pub fn port_of(field: &str, port: u32) -> Result<u16> {
    u16::try_from(port).ok().filter(|&port| port > 0).ok_or_else(|| invalid(field, "must be from 1 to 65535"))
}
