//! A client for servers outside Thimble, such as OIDC issuers and the approval webhook.

use std::time::Duration;

use http::{HeaderMap, header};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};

/// A client that trusts the system's CAs and those given, and follows no redirect.
pub fn client(extra_ca_pem: Option<&str>) -> anyhow::Result<reqwest::Client> {
    let extra = reqwest::Certificate::from_pem_bundle(extra_ca_pem.unwrap_or_default().as_bytes())?;
    Ok(reqwest::Client::builder()
        .tls_certs_merge(extra)
        .redirect(reqwest::redirect::Policy::none())
        .timeout(Duration::from_secs(10))
        .build()?)
}

/// How long a server asks its client to wait, which it gives in seconds or as a date.
pub fn retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = DateTimeParser::new().parse_timestamp(text).ok()?;
    date.duration_since(now).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_to_come() {
        let now = "2027-01-01T10:00:00Z".parse().unwrap();
        for (text, seconds) in [
            ("7", Some(7)),
            ("Fri, 01 Jan 2027 10:00:30 GMT", Some(30)),
            ("Fri, 01 Jan 2027 09:00:00 GMT", None),
            ("-1", None),
        ] {
            let headers = HeaderMap::from_iter([(header::RETRY_AFTER, text.parse().unwrap())]);
            assert_eq!(retry_after(&headers, now), seconds.map(Duration::from_secs), "{text}");
        }
    }
}
