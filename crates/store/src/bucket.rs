//! The client of an S3 bucket: whom it trusts, and when it tries again.
//!
//! `object_store` repeats a request after a lost connection, a timeout, 408, 429 or 5xx, with jittered back-off.
//! [`Transport`] sits below that loop, and adds what providers advise beyond it.

use std::time::Duration;

use anyhow::{Context, ensure};
use http::{Method, StatusCode};
use jiff::Timestamp;
use object_store::{
    BackoffConfig, Certificate, ClientOptions, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, Checksum},
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
    },
};
use thimble_model::text::with_causes;
use thimble_runtime::https::retry_after;

use crate::store::Settings;

const BACKOFF: BackoffConfig =
    BackoffConfig { init_backoff: Duration::from_millis(250), max_backoff: Duration::from_secs(8), base: 3. };
/// No try begins after `retry_timeout`, so that must be longer than the 30 seconds after which one try times out.
pub const PATIENT: RetryConfig =
    RetryConfig { backoff: BACKOFF, max_retries: 10, retry_timeout: Duration::from_secs(45) };
/// For a check, which should report a failure rather than outlast it.
pub const BRIEF: RetryConfig = RetryConfig { backoff: BACKOFF, max_retries: 2, retry_timeout: Duration::from_secs(3) };

/// AWS advises sending a request of up to this size again if its answer is seconds late.
const SMALL_REQUEST_BYTES: usize = 512 << 10;
const LATE: Duration = Duration::from_secs(4);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(20);

pub fn connect(name: &str, settings: &Settings, retry: RetryConfig) -> anyhow::Result<AmazonS3> {
    let pem = settings.s3_ca.as_deref().unwrap_or_default().trim();
    let extra_cas = Certificate::from_pem_bundle(pem.as_bytes()).context("storage.s3.ca is not PEM")?;
    ensure!(pem.is_empty() || !extra_cas.is_empty(), "storage.s3.ca holds no certificate in PEM");
    let mut builder = AmazonS3Builder::from_env()
        .with_bucket_name(name)
        .with_retry(retry)
        .with_http_connector(Connector { extra_cas });
    if settings.s3_checksums {
        builder = builder.with_checksum_algorithm(Checksum::SHA256);
    }
    builder.build().context("cannot use the bucket")
}

/// rustls's error is wrapped in an `io::Error`, which hides it from `source`, so only its text shows.
pub fn is_untrusted_certificate(error: &dyn std::error::Error) -> bool {
    with_causes(error).contains("invalid peer certificate")
}

/// Adds the CAs here, since the builder's `with_client_options` would drop the options that came from `AWS_*`.
#[derive(Debug)]
struct Connector {
    extra_cas: Vec<Certificate>,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let options = self.extra_cas.iter().cloned().fold(options.clone(), ClientOptions::with_root_certificate);
        let http = ReqwestConnector::default().connect(&options)?;
        Ok(HttpClient::new(Transport { http }))
    }
}

#[derive(Debug)]
struct Transport {
    http: HttpClient,
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let response = self.send(request).await?;
        let status = response.status();
        if status == StatusCode::BAD_REQUEST {
            return reveal_timeout(response).await;
        }
        if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
            && let Some(wait) = retry_after(response.headers(), Timestamp::now())
        {
            tokio::time::sleep(wait.min(MAX_RETRY_AFTER)).await;
        }
        Ok(response)
    }
}

impl Transport {
    /// The second try gets the whole timeout, so that a store that is always slow still works.
    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if is_small_and_repeatable(&request)
            && let Ok(outcome) = tokio::time::timeout(LATE, self.http.execute(request.clone())).await
        {
            return outcome;
        }
        self.http.execute(request).await
    }
}

/// Thimble makes no conditional write, so repeating a PUT changes nothing. Of the POSTs, only deleting is as harmless.
fn is_small_and_repeatable(request: &HttpRequest) -> bool {
    let is_deletion = request.uri().query().is_some_and(|query| query.trim_end_matches('=') == "delete");
    let is_repeatable = request.method() != Method::POST || is_deletion;
    is_repeatable && request.body().content_length() <= SMALL_REQUEST_BYTES
}

/// S3 reports an upload that stalled as 400 `RequestTimeout`. As 408 it is tried again.
async fn reveal_timeout(response: HttpResponse) -> Result<HttpResponse, HttpError> {
    let (mut parts, body) = response.into_parts();
    let body = body.bytes().await.map_err(|error| HttpError::new(HttpErrorKind::Interrupted, error))?;
    if String::from_utf8_lossy(&body).contains("<Code>RequestTimeout</Code>") {
        parts.status = StatusCode::REQUEST_TIMEOUT;
    }
    Ok(HttpResponse::from_parts(parts, body.into()))
}

#[cfg(test)]
pub mod testing {
    use std::{collections::VecDeque, sync::Arc};

    use parking_lot::Mutex;

    use super::*;
    use crate::store::{Backend, Store};

    pub enum Reply {
        Status(u16, String),
        SlowDown { seconds: u32 },
        Silence,
    }

    pub fn error(status: u16, code: &str) -> Reply {
        Reply::Status(status, format!("<Error><Code>{code}</Code></Error>"))
    }

    /// Gives the replies in turn, in place of the network.
    #[derive(Clone)]
    struct Script(Arc<Mutex<VecDeque<Reply>>>);

    impl std::fmt::Debug for Script {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("script")
        }
    }

    #[async_trait::async_trait]
    impl HttpService for Script {
        async fn call(&self, _: HttpRequest) -> Result<HttpResponse, HttpError> {
            let reply = self.0.lock().pop_front().expect("a request too many");
            let response = http::Response::builder().header("etag", "x");
            let (response, body) = match reply {
                Reply::Status(status, body) => (response.status(status), body),
                Reply::SlowDown { seconds } => (response.status(503).header("retry-after", seconds), String::new()),
                Reply::Silence => std::future::pending().await,
            };
            Ok(response.header("content-length", body.len()).body(body.into()).unwrap())
        }
    }

    impl HttpConnector for Script {
        fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
            Ok(HttpClient::new(Transport { http: HttpClient::new(self.clone()) }))
        }
    }

    pub fn scripted(retry: RetryConfig, replies: Vec<Reply>) -> Store {
        let builder = AmazonS3Builder::new().with_bucket_name("b").with_skip_signature(true).with_retry(retry);
        let script = Script(Arc::new(Mutex::new(replies.into())));
        let bucket = Arc::new(builder.with_http_connector(script).build().unwrap());
        Store { client: bucket.clone(), backend: Backend::Bucket(bucket) }
    }
}

#[cfg(test)]
mod tests {
    use object_store::ObjectStoreExt;
    use tokio::time::Instant;

    use super::{testing::*, *};

    fn ok() -> Reply {
        Reply::Status(200, String::new())
    }

    #[tokio::test]
    async fn a_write_is_tried_again_only_after_a_failure_that_can_pass() {
        let cases = [
            (vec![error(503, "SlowDown"), error(500, "InternalError"), ok()], true, 0),
            (vec![error(400, "RequestTimeout"), ok()], true, 0),
            (vec![Reply::SlowDown { seconds: 2 }, ok()], true, 2),
            (vec![Reply::Silence, ok()], true, 4),
            (vec![error(400, "InvalidRequest")], false, 0),
            (vec![error(403, "AccessDenied")], false, 0),
        ];
        let runs = cases.into_iter().enumerate().map(|(row, (replies, succeeds, least_seconds))| async move {
            let began = Instant::now();
            let written = scripted(PATIENT, replies).client.put(&"key".into(), "x".into()).await;
            assert_eq!(written.is_ok(), succeeds, "row {row}");
            assert!(began.elapsed().as_secs() >= least_seconds, "row {row}");
        });
        futures::future::join_all(runs).await;
    }

    #[test]
    fn only_a_small_request_that_can_be_repeated_is_sent_again_early() {
        for (method, uri, bytes, expected) in [
            ("GET", "/b/key", 0, true),
            ("PUT", "/b/key", 1000, true),
            ("PUT", "/b/key?partNumber=1", 8 << 20, false),
            ("POST", "/b?delete", 100, true),
            ("POST", "/b/key?uploadId=delete", 100, false),
        ] {
            let request = http::Request::builder().method(method).uri(uri).body(vec![0; bytes].into()).unwrap();
            assert_eq!(is_small_and_repeatable(&request), expected, "{method} {uri}");
        }
    }

    #[tokio::test]
    async fn a_refused_read_means_no_data_only_if_a_listing_lacks_the_key() {
        let denied = || error(403, "AccessDenied");
        let listing = |key: &str| {
            let fields = "<Size>1</Size><LastModified>2027-01-01T00:00:00Z</LastModified>";
            let xml = format!("<ListBucketResult><Contents><Key>{key}</Key>{fields}</Contents></ListBucketResult>");
            Reply::Status(200, xml)
        };
        let cases = [
            (vec![error(404, "NoSuchKey")], Some(None)),
            (vec![error(404, "NoSuchBucket")], None),
            (vec![denied(), listing("a/other")], Some(None)),
            (vec![denied(), listing("a/key"), denied()], None),
            (vec![denied(), denied()], None),
            // It was written between the read and the listing.
            (vec![denied(), listing("a/key"), Reply::Status(200, "new".into())], Some(Some("new".into()))),
        ];
        for (row, (replies, expected)) in cases.into_iter().enumerate() {
            assert_eq!(scripted(PATIENT, replies).read(&"a/key".into()).await.ok(), expected, "row {row}");
        }
    }

    #[test]
    fn a_ca_that_is_not_a_certificate_is_named() {
        let settings = Settings { s3_ca: Some("/etc/ca.crt".into()), ..Settings::default() };
        let error = connect("b", &settings, BRIEF).unwrap_err();
        assert_eq!(error.to_string(), "storage.s3.ca holds no certificate in PEM");
    }
}
