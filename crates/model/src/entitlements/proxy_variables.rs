//! The environment by which a sandbox finds the egress proxy.

use std::{collections::BTreeMap, net::IpAddr};

use thimble_proto::pod::PROXY_PORT;

use super::{Destination, Grant};

/// The variables that send a session's tools to the proxy, but not for what it reaches directly.
pub fn proxy_variables(grants: &[Grant], proxy: IpAddr) -> BTreeMap<String, String> {
    if !grants.iter().any(|grant| matches!(grant.to, Destination::Host(_))) {
        return BTreeMap::new();
    }
    let mut direct = ["localhost", "127.0.0.1", "::1", "0.0.0.0", "sandbox"].map(str::to_owned).to_vec();
    for grant in grants {
        direct.extend(grant.names.iter().map(|name| name.trim_start_matches('*').to_owned()));
        if let Destination::Range(range) = grant.to {
            let is_one_address = range.prefix_len() == range.max_prefix_len();
            direct.push(if is_one_address { range.addr().to_string() } else { range.to_string() });
        }
    }
    let url = format!("http://{}", std::net::SocketAddr::new(proxy, PROXY_PORT));
    let no_proxy = direct.join(",");
    let mut variables = BTreeMap::new();
    for (name, value) in [("HTTP_PROXY", &url), ("HTTPS_PROXY", &url), ("NO_PROXY", &no_proxy)] {
        // Tools differ in which case they read.
        variables.insert(name.to_owned(), value.clone());
        variables.insert(name.to_lowercase(), value.clone());
    }
    variables
}
