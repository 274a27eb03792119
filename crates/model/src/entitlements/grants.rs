//! A session's egress: each destination that it asks for, under the conditions of a template rule that covers it.

use std::net::SocketAddr;

use ipnet::IpNet;

use super::{path_pattern, ranges};
use crate::{
    names::Host,
    resources::{Cidr, Credential, EgressRule, PodPeer, SandboxTemplateSpec, TemplateRule},
};

const WEB_PORTS: [u16; 2] = [80, 443];

/// The parts of the cluster that a sandbox must not reach merely because a rule is wide.
#[derive(Clone, Debug, Default)]
pub struct Protected {
    pub cluster_cidrs: Vec<IpNet>,
    pub system_namespace: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Range(IpNet),
    Pods(PodPeer),
    Host(Host),
}

/// One destination that a session may reach, and on what conditions. An empty list sets no condition.
#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub to: Destination,
    pub ports: Vec<u16>,
    pub names: Vec<Host>,
    pub methods: Vec<String>,
    pub paths: Vec<String>,
    pub credential: Option<Credential>,
    pub allow_ranges: Vec<Cidr>,
}

impl Grant {
    pub fn names_host(&self, host: &Host) -> bool {
        matches!(&self.to, Destination::Host(pattern) if pattern.covers(host))
    }

    /// Whether it could let a direct connection through. A private address may be that of a Service, which becomes
    /// another address and port before the network policy sees it, and pods can have any address.
    pub fn may_reach(&self, to: SocketAddr, protected: &Protected) -> bool {
        match &self.to {
            Destination::Range(range) => {
                let is_private = !ranges::may_dial(to.ip(), [], &protected.cluster_cidrs);
                let allows_port = self.ports.is_empty() || self.ports.contains(&to.port());
                is_private || (range.contains(&to.ip()) && allows_port)
            }
            Destination::Pods(_) => true,
            Destination::Host(_) => false,
        }
    }

    /// Whether the proxy must read the requests to enforce it.
    pub fn needs_inspection(&self) -> bool {
        self.credential.is_some() || !self.methods.is_empty() || !self.paths.is_empty()
    }

    pub fn allows_request(&self, method: &str, path: &str) -> bool {
        let allows_method =
            self.methods.is_empty() || self.methods.iter().any(|allowed| allowed.eq_ignore_ascii_case(method));
        if !allows_method {
            return false;
        }
        self.paths.is_empty() || self.paths.iter().any(|pattern| path_pattern::covers(pattern, path))
    }
}

/// The grants, and the first destination that was asked for and lies outside the template's rules.
pub fn grant(
    asked: Option<&[EgressRule]>,
    template: &SandboxTemplateSpec,
    protected: &Protected,
) -> (Vec<Grant>, Option<String>) {
    let mut grants = Vec::new();
    let Some(asked) = asked else {
        // A session that names no rules gets the template's own.
        for offer in &template.egress {
            grants.extend(destinations(&offer.rule).filter_map(|to| grant_under(&to, &offer.rule, offer, protected)));
        }
        return (grants, None);
    };
    let mut outside = None;
    for (index, rule) in asked.iter().enumerate() {
        for to in destinations(rule) {
            let before = grants.len();
            let offers = template.egress.iter().chain(&template.egress_on_request);
            grants.extend(offers.filter_map(|offer| grant_under(&to, rule, offer, protected)));
            if grants.len() == before && outside.is_none() {
                outside = Some(format!("egress[{index}] ({})", describe(&to)));
            }
        }
    }
    (grants, outside)
}

/// Checks what the CRD's schema cannot check in a template's egress rules.
pub fn check_template_rules(template: &SandboxTemplateSpec, protected: &Protected) -> Result<(), String> {
    for (field, rules) in [("egress", &template.egress), ("egressOnRequest", &template.egress_on_request)] {
        for (index, offer) in rules.iter().enumerate() {
            if offer.rule.hosts.is_empty() && (offer.credential.is_some() || !offer.allow_ranges.is_empty()) {
                return Err(format!("{field}[{index}]: credential and allowRanges go with hosts."));
            }
            if offer.rule.pods.as_ref().is_some_and(|pods| *pods.namespace == *protected.system_namespace) {
                return Err(format!("{field}[{index}]: a sandbox may not reach Thimble's own namespace."));
            }
        }
    }
    Ok(())
}

fn destinations(rule: &EgressRule) -> impl Iterator<Item = Destination> {
    let ranges = rule.cidrs.iter().map(|cidr| Destination::Range(cidr.0.trunc()));
    let pods = rule.pods.clone().map(Destination::Pods);
    let hosts = rule.hosts.iter().cloned().map(Destination::Host);
    ranges.chain(pods).chain(hosts)
}

fn describe(to: &Destination) -> String {
    match to {
        Destination::Range(range) => range.to_string(),
        Destination::Pods(pods) => format!("pods of {}", pods.namespace),
        Destination::Host(host) => host.to_string(),
    }
}

/// The grant for one destination of the rule `asked`, if the template's rule `offer` covers it and its conditions.
fn grant_under(to: &Destination, asked: &EgressRule, offer: &TemplateRule, protected: &Protected) -> Option<Grant> {
    let rule = &offer.rule;
    let covers_destination = match to {
        Destination::Range(range) => {
            rule.cidrs.iter().any(|cidr| ranges::covers(cidr.0.trunc(), *range, &protected.cluster_cidrs))
        }
        Destination::Pods(pods) => rule.pods.as_ref().is_some_and(|offered| {
            offered.namespace == pods.namespace
                && *pods.namespace != *protected.system_namespace
                && offered.labels.iter().all(|(key, value)| pods.labels.get(key) == Some(value))
        }),
        Destination::Host(host) => rule.hosts.iter().any(|offered| offered.covers(host)),
    };
    let covers_names = asked.names.iter().all(|name| rule.names.iter().any(|offered| offered.covers(name)));
    if !covers_destination || !covers_names {
        return None;
    }
    let ports = if rule.ports.is_empty() && !rule.hosts.is_empty() { &WEB_PORTS[..] } else { &rule.ports };
    Some(Grant {
        to: to.clone(),
        ports: within(&asked.ports, ports, PartialEq::eq)?,
        names: asked.names.clone(),
        methods: within(&asked.methods, &rule.methods, |offered, method| offered.eq_ignore_ascii_case(method))?,
        paths: within(&asked.paths, &rule.paths, |offered, path| path_pattern::covers(offered, path))?,
        credential: offer.credential.clone(),
        allow_ranges: offer.allow_ranges.clone(),
    })
}

/// The narrower of two conditions, unless what is asked goes beyond what is offered.
fn within<T: Clone>(asked: &[T], offered: &[T], covers: impl Fn(&T, &T) -> bool) -> Option<Vec<T>> {
    if asked.is_empty() {
        return Some(offered.to_vec());
    }
    let is_offered = |item: &T| offered.iter().any(|offer| covers(offer, item));
    let fits = offered.is_empty() || asked.iter().all(is_offered);
    fits.then(|| asked.to_vec())
}

#[cfg(test)]
mod tests {
    use crate::testing::entitlements;

    const OFFER: &str = "
        egress: [{hosts: [packages.test]}],
        egressOnRequest: [
          {cidrs: [0.0.0.0/0], ports: [5432, 6379], names: ['*.db.test']},
          {pods: {namespace: data, labels: {app: db}}},
          {hosts: ['*.git.test'], methods: [GET], paths: ['/org/**'], credential: {slot: git}}]";

    #[test]
    fn a_rule_must_lie_within_one_of_the_template() {
        let granted = |rule: &str| entitlements(&format!("egress: [{rule}]"), OFFER).refused.is_none();
        for rule in [
            "{hosts: [Packages.Test], ports: [443]}",
            "{cidrs: [203.0.113.0/24], ports: [5432], names: [a.db.test]}",
            "{pods: {namespace: data, labels: {app: db, shard: one}}}",
            "{hosts: [a.git.test], paths: ['/org/repo/**']}",
        ] {
            assert!(granted(rule), "{rule}");
        }
        for rule in [
            "{hosts: [packages.test], ports: [22]}",
            "{hosts: [packages.test, other.test]}",
            "{cidrs: [10.50.0.0/24]}",
            "{cidrs: [169.254.0.0/16]}",
            "{cidrs: [203.0.113.0/24], ports: [22]}",
            "{cidrs: [203.0.113.0/24], names: [leak.test]}",
            "{pods: {namespace: data}}",
            "{hosts: [a.git.test], methods: [POST]}",
            "{hosts: [a.git.test], paths: ['/**']}",
        ] {
            assert!(!granted(rule), "{rule}");
        }
    }

    #[test]
    fn a_rule_inherits_the_conditions_of_the_one_that_covers_it() {
        let [grant] = &entitlements("egress: [{hosts: [a.git.test]}]", OFFER).grants[..] else { panic!() };
        assert_eq!(grant.ports, [80, 443]);
        assert!(grant.credential.is_some());
        let requests = [("GET", "/org/x"), ("POST", "/org/x"), ("GET", "/other")];
        assert_eq!(requests.map(|(method, path)| grant.allows_request(method, path)), [true, false, false]);
    }

    #[test]
    fn omitted_means_the_templates_and_empty_means_none() {
        assert_eq!(entitlements("", OFFER).grants.len(), 1);
        assert_eq!(entitlements("egress: []", OFFER).grants.len(), 0);
    }
}
