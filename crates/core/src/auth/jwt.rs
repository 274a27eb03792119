//! Checks service-account and OIDC tokens, and remembers the answers.
//!
//! A service-account token's signature is checked here before the API server is asked about it, so forged tokens can
//! neither flood the API server nor crowd out real ones.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::FutureExt;
use governor::DefaultDirectRateLimiter;
use jiff::Timestamp;
use jsonwebtoken::{Algorithm, DecodingKey, Validation, errors::ErrorKind};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::{Api, api::PostParams};
use parking_lot::Mutex;
use serde_json::Value;
use thimble_proto::{Reason, Result};
use thimble_runtime::{cluster::Kubernetes, metrics};

use super::{Principal, claims, key_set::KeySet, limiter, oidc::Issuers, unauthenticated};

pub const AUDIENCE: &str = "thimble";
/// After this long an answer is checked again, off the call's path.
const FRESH: Duration = Duration::from_secs(5);
/// An answer this old is checked before it is used, unless that has just been tried and the API server was away.
const STALE: Duration = Duration::from_secs(20);
/// How long known tokens keep working while the API server is away.
const OUTAGE: Duration = Duration::from_mins(15);
const MAX_REMEMBERED: usize = 50_000;

pub struct Verifier {
    kubernetes: Kubernetes,
    cluster_keys: KeySet,
    issuers: Issuers,
    remembered: Mutex<HashMap<String, Answer>>,
    /// Calls that bring the same new token at once share one review.
    review_locks: [tokio::sync::Mutex<()>; 16],
    /// For tokens that no known key has signed.
    unsigned_reviews: DefaultDirectRateLimiter,
}

#[derive(Clone)]
struct Answer {
    principal: Result<Arc<Principal>>,
    expires_at: i64,
    given: Instant,
    /// When checking it again was last begun.
    retried: Instant,
    /// Whether the last check failed for want of an answer.
    is_outage: bool,
}

impl Answer {
    fn lifetime(&self) -> Duration {
        if self.principal.is_err() {
            FRESH
        } else if self.is_outage {
            OUTAGE
        } else {
            STALE
        }
    }
}

impl Verifier {
    pub fn new(kubernetes: Kubernetes, issuers: &str) -> anyhow::Result<Arc<Self>> {
        let api = kubernetes.clone();
        let cluster_keys = KeySet::new(Box::new(move || {
            let api = api.clone();
            async move { Ok(api.send(http::Request::get("/openid/v1/jwks").body(Vec::new())?).await?) }.boxed()
        }));
        Ok(Arc::new(Self {
            issuers: Issuers::parse(issuers)?,
            kubernetes,
            cluster_keys,
            remembered: Mutex::default(),
            review_locks: Default::default(),
            unsigned_reviews: limiter(2, 10),
        }))
    }

    pub fn remembered(self: &Arc<Self>, hash: &str, token: &str) -> Option<Result<Arc<Principal>>> {
        let mut remembered = self.remembered.lock();
        let answer = remembered.get_mut(hash)?;
        if Timestamp::now().as_second() >= answer.expires_at {
            return Some(Err(unauthenticated("it has expired")));
        }
        if answer.given.elapsed() > answer.lifetime() {
            return None;
        }
        if answer.retried.elapsed() > FRESH {
            answer.retried = Instant::now();
            let verifier = self.clone();
            let hash = hash.to_owned();
            let token = token.to_owned();
            tokio::spawn(async move { verifier.check(hash, &token).await });
        }
        Some(answer.principal.clone())
    }

    pub async fn verify(self: &Arc<Self>, hash: String, token: &str) -> Result<Arc<Principal>> {
        let shard = usize::from_str_radix(&hash[..1], 16).unwrap_or(0);
        let _only_review = self.review_locks[shard].lock().await;
        if let Some(answer) = self.remembered(&hash, token) {
            return answer;
        }
        let outcome = self.check(hash.clone(), token).await;
        // In an outage, the earlier answer is now good for longer.
        self.remembered(&hash, token).unwrap_or(outcome)
    }

    async fn check(&self, hash: String, token: &str) -> Result<Arc<Principal>> {
        let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(token)
            .map_err(|_| unauthenticated("it is not a known API key or a token"))?;
        let expires_at = claims["exp"].as_i64().ok_or_else(|| unauthenticated("it has no expiry"))?;
        if Timestamp::now().as_second() >= expires_at {
            return Err(unauthenticated("it has expired"));
        }
        let principal = match self.issuers.check(token, &claims).await {
            Some(outcome) => outcome,
            None => self.review(token, &claims).await,
        };
        let now = Instant::now();
        let mut remembered = self.remembered.lock();
        let principal = principal.map(Arc::new);
        if principal.as_ref().is_err_and(|refusal| refusal.reason != Reason::Unauthenticated) {
            if let Some(answer) = remembered.get_mut(&hash) {
                answer.retried = now;
                answer.is_outage = true;
            }
            return principal;
        }
        if remembered.len() >= MAX_REMEMBERED {
            remembered.retain(|_, answer| answer.principal.is_ok() && answer.given.elapsed() < OUTAGE);
        }
        if remembered.len() >= MAX_REMEMBERED / 10 * 9 && principal.is_ok() {
            remembered.retain(|_, _| rand::random());
        }
        remembered.insert(
            hash,
            Answer { principal: principal.clone(), expires_at, given: now, retried: now, is_outage: false },
        );
        principal
    }

    async fn review(&self, token: &str, claims: &Value) -> Result<Principal> {
        if !claims["sub"].as_str().is_some_and(|subject| subject.starts_with("system:serviceaccount:")) {
            return Err(unauthenticated("its issuer is not known here"));
        }
        if !claims::values(claims, "aud").any(|audience| audience == AUDIENCE) {
            return Err(unauthenticated(format!("its audience is not {AUDIENCE}")));
        }
        let (algorithm, key_id) = header(token)?;
        match self.cluster_keys.find(key_id.as_deref()).await.filter(|keys| !keys.is_empty()) {
            Some(keys) => validate(token, algorithm, &keys)?,
            None => self.unsigned_reviews.check().map_err(|_| {
                Reason::RateLimited.because("Too many unknown tokens.").retry_after(Duration::from_secs(1))
            })?,
        }
        metrics::IDENTITY_LOOKUPS.with_label_values(&["review"]).inc();
        let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: Some(vec![AUDIENCE.into()]) };
        let api = Api::<TokenReview>::all(self.kubernetes.client().clone());
        let review = TokenReview { spec, ..TokenReview::default() };
        let params = PostParams::default();
        let answer =
            tokio::time::timeout(Duration::from_secs(3), self.kubernetes.call(api.create(&params, &review))).await;
        let unanswered = |_| Reason::ClusterUnavailable.because("Kubernetes cannot check the token now. Try again.");
        let status = answer.map_err(unanswered)??.status.unwrap_or_default();
        let is_accepted = status.authenticated == Some(true)
            && status.audiences.iter().flatten().any(|audience| audience == AUDIENCE);
        let user = status.user.and_then(|user| user.username);
        let user = user.filter(|user| is_accepted && user.starts_with("system:serviceaccount:"));
        user.map(Principal::ServiceAccount).ok_or_else(|| unauthenticated("Kubernetes does not accept it"))
    }
}

/// The algorithm and key id. Shared-secret algorithms are refused, since anyone could sign with a public key as secret.
pub fn header(token: &str) -> Result<(Algorithm, Option<String>)> {
    let header = jsonwebtoken::decode_header(token).ok();
    let header = header.filter(|header| !matches!(header.alg, Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512));
    header.map(|header| (header.alg, header.kid)).ok_or_else(|| unauthenticated("its algorithm is not accepted"))
}

/// Checks all but the audience, which the caller does, since not every issuer puts it in `aud`.
pub fn validate(token: &str, algorithm: Algorithm, keys: &[DecodingKey]) -> Result<()> {
    let mut validation = Validation::new(algorithm);
    validation.validate_aud = false;
    validation.set_required_spec_claims(&["exp", "iss", "sub"]);
    validation.validate_nbf = true;
    validation.leeway = 30;
    let mut why = "its signature is wrong".to_owned();
    for key in keys {
        let decoded = jsonwebtoken::decode::<serde::de::IgnoredAny>(token, key, &validation);
        match decoded.map_err(jsonwebtoken::errors::Error::into_kind) {
            Ok(_) => return Ok(()),
            Err(ErrorKind::ImmatureSignature) => why = "it is not valid yet".into(),
            Err(ErrorKind::MissingRequiredClaim(claim)) => why = format!("it has no {claim} claim"),
            Err(_) => {}
        }
    }
    Err(unauthenticated(why))
}
