//! The proxy's decisions about names, addresses and requests, as pure functions of a session's grants.
//!
//! A grant is one destination of an egress rule, with the rule's conditions. The callers do the I/O, and record what
//! is refused.

#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};

use http::{Request, header, uri::Authority};
use thimble_model::{
    entitlements::{Grant, Protected, is_plain_path, ranges},
    names::Host,
    resources::Credential,
};

pub const NO_RULE: &str = "no egress rule allows it";
const NOT_A_NAME: &str = "only host names can be allowed here, not addresses";
const NEEDS_CONNECT: &str =
    "allowed names resolve to the proxy, where ports other than 80 and 443 need CONNECT, as HTTPS_PROXY gives it";
const HOST_MISMATCH: &str = "the Host header differs from the host that was allowed";
const HTTPS_WITHOUT_CONNECT: &str = "HTTPS goes through a proxy with CONNECT";

/// A host and port that the session's rules allow.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub host: Host,
    pub port: u16,
    /// The grants that allow it.
    pub grants: Vec<Grant>,
}

/// Why a host is not allowed.
#[derive(Debug, PartialEq)]
pub struct Denial {
    /// In normal form if it is a host name, and otherwise as the sandbox gave it.
    pub host: String,
    pub reason: &'static str,
}

/// The verdict on an HTTP request to a target whose requests the proxy reads.
#[derive(Debug, PartialEq)]
pub enum RequestVerdict<'a> {
    Allow { credential: Option<&'a Credential> },
    Deny,
}

/// The grants that allow a connection to the host and port.
pub fn grants_for(host: &Host, port: u16, mut grants: Vec<Grant>) -> Vec<Grant> {
    grants.retain(|grant| grant.names_host(host) && grant.ports.contains(&port));
    grants
}

impl Target {
    /// Judges a name that a sandbox gave in a `CONNECT`, a URL, a Host header or a TLS hello.
    pub fn check(name: &str, port: u16, grants: Vec<Grant>) -> Result<Self, Denial> {
        let Some(host) = Host::exact(name) else {
            return Err(Denial { host: name.to_owned(), reason: NOT_A_NAME });
        };
        let grants = grants_for(&host, port, grants);
        if grants.is_empty() {
            return Err(Denial { host: host.to_string(), reason: NO_RULE });
        }
        Ok(Self { host, port, grants })
    }

    /// Whether the proxy must read the requests, to check their methods and paths or to add a credential.
    pub fn needs_inspection(&self) -> bool {
        self.grants.iter().any(Grant::needs_inspection)
    }

    /// Whether the server name of a TLS hello is this host.
    pub fn matches_tls_name(&self, name: &str) -> bool {
        name.trim_end_matches('.').eq_ignore_ascii_case(&self.host)
    }

    /// The first of the host's addresses that is private or the cluster's, and that no grant's `allowRanges` opens.
    pub fn forbidden_address(&self, addresses: &[IpAddr], protected: &Protected) -> Option<IpAddr> {
        addresses.iter().copied().find(|&address| {
            let granted = self.grants.iter().flat_map(|grant| &grant.allow_ranges).map(|range| range.0.trunc());
            !ranges::may_dial(address, granted, &protected.cluster_cidrs)
        })
    }

    /// Only a grant that allows the request can lend it a credential.
    pub fn check_request(&self, method: &str, path: &str) -> RequestVerdict<'_> {
        // The reply to a TRACE repeats the request, which would show the credential to the sandbox.
        if method.eq_ignore_ascii_case("TRACE") || !is_plain_path(path) {
            return RequestVerdict::Deny;
        }
        let allowing: Vec<_> = self.grants.iter().filter(|grant| grant.allows_request(method, path)).collect();
        if allowing.is_empty() {
            return RequestVerdict::Deny;
        }
        RequestVerdict::Allow { credential: allowing.into_iter().find_map(|grant| grant.credential.as_ref()) }
    }

    /// Whether every grant that allowed this target is still in force with the same conditions. `current` holds the
    /// grants that allow this host and port now, so a change to a rule's other hosts or ports makes no difference.
    pub fn is_still_allowed(&self, current: &[Grant]) -> bool {
        self.grants.iter().all(|old| current.iter().any(|new| have_same_conditions(old, new)))
    }

    /// The value of the Host header, which leaves out the scheme's default port.
    pub fn authority(&self, is_tls: bool) -> String {
        let default_port = if is_tls { 443 } else { 80 };
        if self.port == default_port { self.host.to_string() } else { format!("{}:{}", self.host, self.port) }
    }
}

fn have_same_conditions(old: &Grant, new: &Grant) -> bool {
    old.methods == new.methods
        && old.paths == new.paths
        && old.credential == new.credential
        && old.allow_ranges == new.allow_ranges
}

/// How to answer a DNS query.
#[derive(Debug, PartialEq)]
pub enum LookupVerdict {
    /// With the name's real records. A rule lists it in `names`, and the sandbox connects without the proxy.
    Resolve(Host),
    /// With the proxy's address. A rule lists it in `hosts`.
    ProxyAddress,
    /// With NXDOMAIN, and a record of the refusal.
    Deny,
    /// With NXDOMAIN and no record. Many programs look up the names of addresses, which is no attempt to reach
    /// anything.
    ReverseLookup,
}

/// `name` is as a query has it, with a final dot.
pub fn check_lookup(name: &str, grants: &[Grant]) -> LookupVerdict {
    if let Some(host) = Host::exact(name) {
        let mut direct_names = grants.iter().flat_map(|grant| &grant.names);
        if direct_names.any(|pattern| pattern.covers(&host)) {
            return LookupVerdict::Resolve(host);
        }
        if grants.iter().any(|grant| grant.names_host(&host)) {
            return LookupVerdict::ProxyAddress;
        }
    }
    if name.to_ascii_lowercase().ends_with(".arpa.") { LookupVerdict::ReverseLookup } else { LookupVerdict::Deny }
}

/// Judges a connection that does not go through the proxy. It is an error only if the NetworkPolicy is certain to drop
/// it.
pub fn check_direct(
    to: SocketAddr,
    proxy_address: IpAddr,
    grants: &[Grant],
    protected: &Protected,
) -> Result<(), &'static str> {
    if to.ip() == proxy_address {
        return Err(NEEDS_CONNECT);
    }
    if grants.iter().any(|grant| grant.may_reach(to, protected)) { Ok(()) } else { Err(NO_RULE) }
}

/// The host that a tunnel was opened to, which is the only one that its requests may name.
#[derive(Clone)]
pub struct TunnelHost {
    pub host: Host,
    pub port: u16,
    pub is_tls: bool,
}

/// Every place in which an HTTP request names a host.
pub struct RequestHosts<'a> {
    tunnel: Option<&'a TunnelHost>,
    scheme: Option<&'a str>,
    in_url: Option<&'a Authority>,
    /// One for each Host header, and `None` for one that cannot be parsed.
    in_headers: Vec<Option<Authority>>,
}

impl<'a> RequestHosts<'a> {
    pub fn of<B>(request: &'a Request<B>, tunnel: Option<&'a TunnelHost>) -> Self {
        let headers = request.headers().get_all(header::HOST);
        Self {
            tunnel,
            scheme: request.uri().scheme_str(),
            in_url: request.uri().authority(),
            in_headers: headers.iter().map(|value| Authority::try_from(value.as_bytes()).ok()).collect(),
        }
    }

    /// The host and port to judge: the tunnel's, or else the URL's, or else the first Host header's.
    pub fn destination(&self) -> (&str, u16) {
        if let Some(tunnel) = self.tunnel {
            return (&tunnel.host, tunnel.port);
        }
        let first_header = self.in_headers.first().and_then(Option::as_ref);
        match self.in_url.or(first_header) {
            Some(authority) => (authority.host(), authority.port_u16().unwrap_or(80)),
            None => ("", 80),
        }
    }

    /// The URL and every Host header must name the target, or a server that hosts many sites could serve another.
    pub fn check_agreement(&self, target: &Target) -> Result<(), &'static str> {
        let names_target = |authority: &Authority| {
            Host::exact(authority.host()).as_ref() == Some(&target.host)
                && authority.port_u16().is_none_or(|port| port == target.port)
        };
        let headers_agree = self.in_headers.iter().all(|header| header.as_ref().is_some_and(names_target));
        let url_agrees = self.in_url.is_none_or(names_target);
        if !headers_agree || !url_agrees {
            return Err(HOST_MISMATCH);
        }
        if self.tunnel.is_none() && self.scheme.is_some_and(|scheme| scheme != "http") {
            return Err(HTTPS_WITHOUT_CONNECT);
        }
        Ok(())
    }
}

/// Whether the first bytes of a tunnel are an HTTP request, whose Host header must then be checked.
pub fn looks_like_http(start: &[u8]) -> bool {
    let first_line = start.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
    let has_version = first_line.windows(6).any(|window| window == b" HTTP/");
    let has_method = ["GET ", "POST ", "PUT ", "HEAD "].iter().any(|method| first_line.starts_with(method.as_bytes()));
    has_version || has_method
}
