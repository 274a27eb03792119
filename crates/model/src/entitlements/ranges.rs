//! The address ranges that a sandbox reaches only if a template names them.

use std::{net::IpAddr, sync::LazyLock};

use ipnet::IpNet;

/// Private, shared, loopback, link-local (where metadata services live), multicast and reserved ranges, and the IPv6
/// ranges that embed an IPv4 address.
static PROTECTED: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
     192.168.0.0/16 198.18.0.0/15 224.0.0.0/3 ::/96 64:ff9b::/96 64:ff9b:1::/48 2001::/32 2002::/16 fc00::/7 fe80::/9 ff00::/8"
        .split_whitespace()
        .filter_map(|range| range.parse().ok())
        .collect()
});

/// The protected ranges that lie strictly inside `range`, and are left out of it.
pub fn holes(range: IpNet, cluster: &[IpNet]) -> Vec<IpNet> {
    let inside = |hole: &&IpNet| range.contains(*hole) && hole.prefix_len() > range.prefix_len();
    IpNet::aggregate(&PROTECTED.iter().chain(cluster).filter(inside).copied().collect())
}

/// Whether granting `range` grants any of `asked`, rather than `asked` being in one of its holes.
pub fn covers(range: IpNet, asked: IpNet, cluster: &[IpNet]) -> bool {
    range.contains(&asked) && !holes(range, cluster).iter().any(|hole| hole.contains(&asked))
}

/// Whether the proxy may dial an address that an allowed name resolved to.
pub fn may_dial(address: IpAddr, granted: impl IntoIterator<Item = IpNet>, cluster: &[IpNet]) -> bool {
    let address = address.to_canonical();
    let is_protected = PROTECTED.iter().chain(cluster).any(|range| range.contains(&address));
    !is_protected || granted.into_iter().any(|range| covers(range, address.into(), cluster))
}

/// Whether a client of the gateway is likely to be on a nearby network, which is assumed of any private address.
pub fn is_private(address: IpAddr) -> bool {
    !may_dial(address, [], &[])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dials(address: &str, granted: &[&str]) -> bool {
        let cluster = ["198.51.100.0/24".parse().unwrap(), "10.244.0.0/16".parse().unwrap()];
        may_dial(address.parse().unwrap(), granted.iter().map(|range| range.parse().unwrap()), &cluster)
    }

    #[test]
    fn only_public_addresses_are_dialled_unasked() {
        assert!(dials("203.0.113.10", &[]) && dials("2001:db8::1", &[]));
        let protected = "127.0.0.1 0.0.0.0 10.50.0.10 172.31.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16 \
                         198.51.100.7 255.255.255.255 ::1 :: fd00:ec2::254 fe80::1 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe";
        for address in protected.split_whitespace() {
            assert!(!dials(address, &[]) && !dials(address, &["0.0.0.0/0", "::/0"]), "{address}");
        }
    }

    #[test]
    fn a_granted_private_range_opens_neither_its_neighbours_nor_the_cluster() {
        assert!(dials("10.50.0.10", &["10.50.0.0/24"]) && dials("10.50.0.10", &["10.0.0.0/8"]));
        assert!(!dials("10.51.0.10", &["10.50.0.0/24"]) && !dials("10.244.0.5", &["10.0.0.0/8"]));
    }
}
