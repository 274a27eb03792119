use thimble_model::{entitlements::Destination, resources::Scheme};

use super::*;

fn host(name: &str) -> Host {
    name.parse().unwrap()
}

fn host_grant(pattern: &str) -> Grant {
    Grant {
        to: Destination::Host(host(pattern)),
        ports: vec![80, 443],
        names: Vec::new(),
        methods: Vec::new(),
        paths: Vec::new(),
        credential: None,
        allow_ranges: Vec::new(),
    }
}

fn range_grant(range: &str) -> Grant {
    Grant { to: Destination::Range(range.parse().unwrap()), ports: vec![5432], ..host_grant("unused.test") }
}

fn credential() -> Credential {
    Credential {
        secret: Some("git".into()),
        key: None,
        slot: None,
        scheme: Scheme::Bearer,
        username: None,
        header: None,
    }
}

fn target(grants: Vec<Grant>) -> Target {
    Target { host: host("a.test"), port: 443, grants }
}

#[test]
fn a_connection_needs_a_grant_for_its_name_and_port() {
    let exact = host_grant("a.test");
    let wildcard = host_grant("*.b.test");
    let grants = vec![exact.clone(), wildcard.clone(), range_grant("203.0.113.0/24")];
    let allowed = |name, port, grant: &Grant| Ok(Target { host: host(name), port, grants: vec![grant.clone()] });
    let denied = |name: &str, reason| Err(Denial { host: name.into(), reason });
    let cases = [
        ("a.test", 443, allowed("a.test", 443, &exact)),
        ("A.Test.", 80, allowed("a.test", 80, &exact)),
        ("x.y.b.test", 443, allowed("x.y.b.test", 443, &wildcard)),
        ("A.test", 22, denied("a.test", NO_RULE)),
        ("x.a.test", 443, denied("x.a.test", NO_RULE)),
        ("a.test.c.test", 443, denied("a.test.c.test", NO_RULE)),
        ("b.test", 443, denied("b.test", NO_RULE)),
        ("xb.test", 443, denied("xb.test", NO_RULE)),
        ("*.b.test", 443, denied("*.b.test", NOT_A_NAME)),
        ("203.0.113.7", 5432, denied("203.0.113.7", NOT_A_NAME)),
        ("0xCB007107", 443, denied("0xCB007107", NOT_A_NAME)),
        ("[2001:db8::1]", 443, denied("[2001:db8::1]", NOT_A_NAME)),
        ("", 80, denied("", NOT_A_NAME)),
    ];
    for (name, port, expected) in cases {
        assert_eq!(Target::check(name, port, grants.clone()), expected, "{name}:{port}");
    }
}

#[test]
fn a_lookup_gives_real_addresses_only_for_names_that_are_reached_directly() {
    let direct = Grant { names: vec![host("db.b.test")], ..range_grant("203.0.113.0/24") };
    let grants = [host_grant("*.b.test"), direct];
    let cases = [
        ("DB.b.test.", LookupVerdict::Resolve(host("db.b.test"))),
        ("www.b.test.", LookupVerdict::ProxyAddress),
        ("b.test.", LookupVerdict::Deny),
        ("*.b.test.", LookupVerdict::Deny),
        (".", LookupVerdict::Deny),
        ("x.arpa.test.", LookupVerdict::Deny),
        ("7.113.0.203.in-addr.ARPA.", LookupVerdict::ReverseLookup),
    ];
    for (name, expected) in cases {
        assert_eq!(check_lookup(name, &grants), expected, "{name}");
    }
}

#[test]
fn one_protected_address_forbids_a_name_unless_its_range_is_granted() {
    let cluster_cidrs = vec!["10.244.0.0/16".parse().unwrap(), "198.51.100.0/24".parse().unwrap()];
    let protected = Protected { cluster_cidrs, ..Protected::default() };
    let cases: [(&[&str], &[&str], Option<&str>); 9] = [
        (&[], &[], None),
        (&["203.0.113.7", "2001:db8::1"], &[], None),
        (&["203.0.113.7", "10.50.0.1"], &[], Some("10.50.0.1")),
        (&["::ffff:10.50.0.1"], &[], Some("::ffff:10.50.0.1")),
        (&["198.51.100.7"], &[], Some("198.51.100.7")),
        (&["10.50.0.1"], &["10.50.0.9/24"], None),
        (&["10.51.0.1"], &["10.50.0.0/24"], Some("10.51.0.1")),
        (&["10.244.0.5"], &["10.0.0.0/8"], Some("10.244.0.5")),
        (&["127.0.0.1"], &["0.0.0.0/0"], Some("127.0.0.1")),
    ];
    for (resolved, granted, expected) in cases {
        let allow_ranges = granted.iter().map(|range| range.parse().unwrap()).collect();
        let target = target(vec![Grant { allow_ranges, ..host_grant("a.test") }]);
        let addresses: Vec<IpAddr> = resolved.iter().map(|address| address.parse().unwrap()).collect();
        let expected = expected.map(|address| address.parse::<IpAddr>().unwrap());
        assert_eq!(target.forbidden_address(&addresses, &protected), expected, "{resolved:?} with {granted:?}");
    }
}

#[test]
fn a_direct_connection_is_refused_only_if_it_is_certain_to_be_dropped() {
    let proxy = "10.96.0.53".parse().unwrap();
    let range = range_grant("203.0.113.0/24");
    let name = host_grant("a.test");
    let cases = [
        ("203.0.113.7:5432", &range, Ok(())),
        ("203.0.113.7:22", &range, Err(NO_RULE)),
        ("192.0.2.7:5432", &range, Err(NO_RULE)),
        // It may be a Service's address, which becomes another before the NetworkPolicy sees it.
        ("10.96.0.9:22", &range, Ok(())),
        ("10.96.0.53:22", &range, Err(NEEDS_CONNECT)),
        ("203.0.113.7:443", &name, Err(NO_RULE)),
    ];
    for (to, grant, expected) in cases {
        let verdict = check_direct(to.parse().unwrap(), proxy, std::slice::from_ref(grant), &Protected::default());
        assert_eq!(verdict, expected, "{to}");
    }
}

#[test]
fn the_url_the_host_headers_and_the_tunnel_must_name_one_host() {
    let tunnel = TunnelHost { host: host("a.test"), port: 443, is_tls: true };
    let cases: [(Option<&TunnelHost>, &str, &[&str], Result<&str, &str>); 15] = [
        (None, "/", &["a.test"], Ok("a.test:80")),
        (None, "/", &["a.test:443"], Ok("a.test:443")),
        (None, "http://a.test/", &[], Ok("a.test:80")),
        (None, "http://a.test/", &["A.test.:80"], Ok("a.test:80")),
        (None, "/", &[], Err(NOT_A_NAME)),
        (None, "http://c.test/", &["a.test"], Err(NO_RULE)),
        (None, "http://a.test/", &["b.test"], Err(HOST_MISMATCH)),
        (None, "http://a.test/", &["a.test:443"], Err(HOST_MISMATCH)),
        (None, "http://a.test/", &["not a host"], Err(HOST_MISMATCH)),
        (None, "/", &["a.test", "b.test"], Err(HOST_MISMATCH)),
        (None, "https://a.test/", &["a.test"], Err(HTTPS_WITHOUT_CONNECT)),
        (Some(&tunnel), "/", &[], Ok("a.test:443")),
        (Some(&tunnel), "https://a.test/", &["a.test"], Ok("a.test:443")),
        (Some(&tunnel), "/", &["b.test"], Err(HOST_MISMATCH)),
        (Some(&tunnel), "https://b.test/", &["a.test"], Err(HOST_MISMATCH)),
    ];
    for (tunnel, url, headers, expected) in cases {
        let mut request = Request::get(url).body(()).unwrap();
        for value in headers {
            request.headers_mut().append(header::HOST, value.parse().unwrap());
        }
        let hosts = RequestHosts::of(&request, tunnel);
        let (name, port) = hosts.destination();
        let verdict = match Target::check(name, port, vec![host_grant("a.test"), host_grant("b.test")]) {
            Ok(target) => hosts.check_agreement(&target).map(|()| format!("{}:{}", target.host, target.port)),
            Err(denial) => Err(denial.reason),
        };
        assert_eq!(verdict, expected.map(str::to_owned), "{url} {headers:?}");
    }
}

#[test]
fn the_tls_name_must_be_the_host_of_the_tunnel() {
    for (name, expected) in [("a.test", true), ("A.TEST.", true), ("x.a.test", false), ("b.test", false), ("", false)] {
        assert_eq!(target(Vec::new()).matches_tls_name(name), expected, "{name}");
    }
}

#[test]
fn a_request_gets_a_credential_only_from_a_grant_that_allows_it() {
    let credential = credential();
    let read = Grant { methods: vec!["GET".into()], ..host_grant("a.test") };
    let api = Grant { paths: vec!["/api/**".into()], credential: Some(credential.clone()), ..host_grant("a.test") };
    let target = target(vec![read, api]);
    let cases = [
        ("GET", "/docs", RequestVerdict::Allow { credential: None }),
        ("GET", "/api/x", RequestVerdict::Allow { credential: Some(&credential) }),
        ("POST", "/api/x", RequestVerdict::Allow { credential: Some(&credential) }),
        ("POST", "/docs", RequestVerdict::Deny),
        ("POST", "/api/../docs", RequestVerdict::Deny),
        ("GET", "/api/%2e%2e/docs", RequestVerdict::Deny),
        ("trace", "/api/x", RequestVerdict::Deny),
    ];
    for (method, path, expected) in cases {
        assert_eq!(target.check_request(method, path), expected, "{method} {path}");
    }
}

#[test]
fn a_connection_stays_allowed_while_its_grants_keep_their_conditions() {
    let plain = || host_grant("a.test");
    let cases = [
        (vec![plain()], true),
        (vec![Grant { ports: vec![443], ..host_grant("*.test") }], true),
        (vec![Grant { methods: vec!["GET".into()], ..plain() }, plain()], true),
        (vec![Grant { methods: vec!["GET".into()], ..plain() }], false),
        (vec![Grant { paths: vec!["/x".into()], ..plain() }], false),
        (vec![Grant { credential: Some(credential()), ..plain() }], false),
        (vec![Grant { allow_ranges: vec!["10.0.0.0/8".parse().unwrap()], ..plain() }], false),
        (vec![], false),
    ];
    for (current, expected) in cases {
        assert_eq!(target(vec![plain()]).is_still_allowed(&current), expected, "{current:?}");
    }
}

#[test]
fn the_host_header_leaves_out_only_the_default_port() {
    let cases = [(443, true, "a.test"), (80, false, "a.test"), (443, false, "a.test:443"), (80, true, "a.test:80")];
    for (port, is_tls, expected) in cases {
        assert_eq!(Target { port, ..target(Vec::new()) }.authority(is_tls), expected);
    }
}

#[test]
fn http_is_recognised_by_its_first_line() {
    let cases = [
        ("GET /", true),
        ("\r\nPROPFIND / HTTP/1.1\r\n", true),
        ("SSH-2.0-OpenSSH\r\n", false),
        ("hello\nGET / HTTP/1.1", false),
        ("", false),
    ];
    for (start, expected) in cases {
        assert_eq!(looks_like_http(start.as_bytes()), expected, "{start:?}");
    }
}
