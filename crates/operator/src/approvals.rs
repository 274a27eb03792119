//! Announces pending approvals to a webhook, expires them, and removes them once they are of no more use.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use aws_lc_rs::hmac;
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;
use reqwest::StatusCode;
use serde_json::json;
use thimble_audit::{AuditSender, Record};
use thimble_model::resources::{ApprovalState, SandboxApproval, SandboxApprovalSpec};
use thimble_runtime::{
    cluster::{ApiError, Cache, Key},
    https,
};
use tokio::time::Instant;

use crate::queue::{Outcome, Reconciler};

/// How long a finished approval can still be looked at. The audit trail keeps it for longer.
const RETENTION: Duration = Duration::from_hours(1);
const MIN_BACKOFF: Duration = Duration::from_secs(1);
/// Someone is waiting, so a webhook that is back should hear soon.
const MAX_BACKOFF: Duration = Duration::from_mins(2);
const MAX_RETRY_AFTER: Duration = Duration::from_mins(10);

#[derive(Clone, clap::Args)]
pub struct Webhook {
    /// Where to announce pending approvals
    #[arg(long, requires = "approval_webhook_key")]
    approval_webhook_url: Option<String>,
    /// A file with the key that signs the announcements
    #[arg(long)]
    approval_webhook_key: Option<PathBuf>,
    /// More CAs to trust for it, in PEM
    #[arg(long, allow_hyphen_values = true)]
    approval_webhook_ca: Option<String>,
}

#[derive(Debug, PartialEq)]
enum Step {
    /// It grants rules for the rest of its session, which owns it and takes it along when deleted.
    Keep,
    /// It has no status yet.
    MarkPending,
    Announce,
    MarkExpired,
    /// Nothing is due until it expires, or until its retention ends.
    Wait(Duration),
    Delete,
}

fn plan(approval: &SandboxApproval, has_webhook: bool, now: Timestamp) -> Step {
    if !approval.granted_rules().is_empty() {
        return Step::Keep;
    }
    let status = approval.decision();
    let expires_at = approval.spec.expires_at;
    let time_until = |time: Timestamp| Duration::try_from(time.duration_since(now)).ok();
    match approval.state(now) {
        ApprovalState::Expired if status.state != ApprovalState::Expired => Step::MarkExpired,
        ApprovalState::Pending if approval.status.is_none() => Step::MarkPending,
        ApprovalState::Pending if has_webhook && !status.announced => Step::Announce,
        ApprovalState::Pending | ApprovalState::Approved => Step::Wait(time_until(expires_at).unwrap_or_default()),
        ApprovalState::Used | ApprovalState::Rejected | ApprovalState::Expired => {
            let finished_at = status.delivered_at.unwrap_or(expires_at);
            let revoked_at = status.revoked_at.unwrap_or_default();
            time_until(finished_at.max(revoked_at) + RETENTION).map_or(Step::Delete, Step::Wait)
        }
    }
}

pub struct ApprovalReconciler {
    pub approvals: Arc<Cache<SandboxApproval>>,
    /// `None` if no webhook is configured.
    pub announcer: Option<Announcer>,
    pub audit: AuditSender,
}

impl Reconciler for ApprovalReconciler {
    const KIND: &'static str = "approval";

    async fn reconcile(&self, key: &Key) -> Outcome {
        let Some(approval) = self.approvals.get(key) else {
            self.forget_failures(key);
            return Ok(None);
        };
        let now = Timestamp::now();
        let step = plan(&approval, self.announcer.is_some(), now);
        if step != Step::Announce {
            self.forget_failures(key);
        }
        match step {
            Step::Keep => {}
            Step::MarkPending => {
                self.patch_status(&approval, json!({"state": ApprovalState::Pending})).await?;
            }
            Step::Announce => {
                if let Some(announcer) = &self.announcer {
                    if let Some(wait) = announcer.wait_before_next_try(key) {
                        let until_expiry = approval.spec.expires_at.duration_since(now).unsigned_abs();
                        return Ok(Some(wait.min(until_expiry)));
                    }
                    // The queue counts and logs a failure, and soon comes back to the wait above.
                    announcer.announce(key, &approval).await?;
                    self.patch_status(&approval, json!({"state": ApprovalState::Pending, "announced": true})).await?;
                }
            }
            Step::MarkExpired => {
                if self.patch_status(&approval, json!({"state": ApprovalState::Expired})).await? {
                    self.audit.send(Record::approval(&approval, "expired"));
                }
            }
            Step::Wait(delay) => return Ok(Some(delay)),
            Step::Delete => self.approvals.delete(key, &approval.uid().unwrap_or_default(), None).await?,
        }
        Ok(None)
    }
}

impl ApprovalReconciler {
    fn forget_failures(&self, key: &Key) {
        if let Some(announcer) = &self.announcer {
            announcer.failures.lock().remove(key);
        }
    }

    /// False if the approval has changed or gone since it was read. That change queues another reconcile.
    async fn patch_status(&self, approval: &SandboxApproval, status: serde_json::Value) -> Result<bool, ApiError> {
        let patch = json!({"metadata": {"resourceVersion": approval.resource_version()}, "status": status});
        match self.approvals.patch_status(&Key::of(&approval.metadata), &patch).await {
            Ok(_) => Ok(true),
            Err(error) if error.is_conflict() || error.is_not_found() => Ok(false),
            Err(error) => Err(error),
        }
    }
}

/// Posts signed announcements to the webhook.
pub struct Announcer {
    http: reqwest::Client,
    url: String,
    /// Read for each announcement, so that the key can be rotated without a restart.
    key_file: PathBuf,
    /// Of each pending approval whose announcement has failed.
    failures: Mutex<HashMap<Key, Failures>>,
}

struct Failures {
    count: u32,
    next_try: Instant,
}

/// The wait after this many failures in a row. `jitter`, from 0 to 1, keeps approvals from being retried together.
fn backoff(failures: u32, retry_after: Option<Duration>, jitter: f64) -> Duration {
    let doubled = MIN_BACKOFF.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1)));
    let own = doubled.min(MAX_BACKOFF).mul_f64(1. - jitter / 4.);
    own.max(retry_after.unwrap_or_default().min(MAX_RETRY_AFTER))
}

impl Announcer {
    pub fn new(webhook: &Webhook) -> anyhow::Result<Option<Self>> {
        let http = https::client(webhook.approval_webhook_ca.as_deref())?;
        let Some(url) = webhook.approval_webhook_url.clone() else { return Ok(None) };
        let Some(key_file) = webhook.approval_webhook_key.clone() else { return Ok(None) };
        Ok(Some(Self { http, url, key_file, failures: Mutex::default() }))
    }

    fn wait_before_next_try(&self, key: &Key) -> Option<Duration> {
        self.failures.lock().get(key)?.next_try.checked_duration_since(Instant::now())
    }

    /// Succeeds if the webhook need not be told again.
    async fn announce(&self, key: &Key, approval: &SandboxApproval) -> anyhow::Result<()> {
        let (error, retry_after) = match self.post(approval).await {
            Ok(response) if response.status().is_success() => return Ok(()),
            // It ends only this approval's posts. An answer about one tenant's request must not silence all others.
            Ok(response) if response.status() == StatusCode::GONE => {
                tracing::warn!(approval = key.1, "the approval webhook answered 410 Gone, so it is not tried again");
                return Ok(());
            }
            Ok(response) => {
                let error = anyhow::anyhow!("the approval webhook answered {}", response.status());
                (error, https::retry_after(response.headers(), Timestamp::now()))
            }
            Err(error) => (error, None),
        };
        let mut failures = self.failures.lock();
        let count = failures.get(key).map_or(1, |earlier| earlier.count + 1);
        let next_try = Instant::now() + backoff(count, retry_after, rand::random());
        failures.insert(key.clone(), Failures { count, next_try });
        Err(error)
    }

    async fn post(&self, approval: &SandboxApproval) -> anyhow::Result<reqwest::Response> {
        let spec = SandboxApprovalSpec { sealed: String::new(), ..approval.spec.clone() };
        let body = json!({"event": "approval.pending", "id": approval.name_any(), "approval": spec}).to_string();
        let time = Timestamp::now().as_second();
        let secret = tokio::fs::read(&self.key_file).await?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.trim_ascii());
        let signature = hex::encode(hmac::sign(&key, format!("{time}.{body}").as_bytes()));
        let request = self
            .http
            .post(&self.url)
            .header("content-type", "application/json")
            .header("thimble-signature", format!("t={time},v1={signature}"))
            .body(body);
        // The error is logged, and the URL may hold a secret.
        Ok(request.send().await.map_err(reqwest::Error::without_url)?)
    }
}

#[cfg(test)]
mod tests {
    use thimble_model::testing::from_yaml;

    use super::*;

    fn at(time: &str) -> Timestamp {
        format!("2027-01-01T{time}:00Z").parse().unwrap()
    }

    fn wait(minutes: u64) -> Step {
        Step::Wait(Duration::from_mins(minutes))
    }

    /// It expires at 10:00.
    fn approval(status: Option<&str>) -> SandboxApproval {
        let spec =
            SandboxApprovalSpec { expires_at: at("10:00"), asking_rules: vec!["p/r".into()], ..Default::default() };
        let mut approval = SandboxApproval::new("a", spec);
        approval.status = status.map(|status| from_yaml(&format!("{{{status}}}")));
        approval
    }

    #[test]
    fn a_pending_approval_gets_a_status_and_is_then_announced_once() {
        for (status, has_webhook, expected) in [
            (None, true, Step::MarkPending),
            (Some("state: Pending"), true, Step::Announce),
            (Some("state: Pending"), false, wait(15)),
            (Some("state: Pending, announced: true"), true, wait(15)),
            (Some("state: Approved"), true, wait(15)),
        ] {
            assert_eq!(plan(&approval(status), has_webhook, at("09:45")), expected, "{status:?}");
        }
    }

    #[test]
    fn the_wait_after_a_failed_post_doubles_up_to_a_limit_unless_the_webhook_asks_for_longer() {
        for (failures, retry_after, jitter, seconds) in [
            (1, None, 0., 1),
            (4, None, 0., 8),
            (4, None, 1., 6),
            (1000, None, 0., 120),
            (1, Some(30), 1., 30),
            (4, Some(0), 0., 8),
            (1, Some(u64::MAX), 0., 600),
        ] {
            let wait = backoff(failures, retry_after.map(Duration::from_secs), jitter);
            assert_eq!(wait, Duration::from_secs(seconds), "{failures} {retry_after:?} {jitter}");
        }
    }

    #[test]
    fn an_approval_expires_unless_used_and_is_removed_an_hour_after_it_finished() {
        let used = "state: Used, deliveredAt: '2027-01-01T09:00:00Z'";
        let revoked = "state: Rejected, forSession: true, revokedAt: '2027-01-01T15:00:00Z'";
        for (status, now, expected) in [
            ("state: Pending", "10:00", Step::MarkExpired),
            ("state: Approved", "10:00", Step::MarkExpired),
            ("state: Pending", "23:00", Step::MarkExpired),
            ("state: Expired", "10:20", wait(40)),
            ("state: Expired", "11:01", Step::Delete),
            (used, "09:10", wait(50)),
            (used, "10:01", Step::Delete),
            // The agent has not yet learned of the rejection.
            ("state: Rejected", "09:00", wait(120)),
            ("state: Approved, forSession: true", "23:00", Step::Keep),
            ("state: Used, forSession: true", "23:00", Step::Keep),
            (revoked, "15:30", wait(30)),
            (revoked, "16:01", Step::Delete),
        ] {
            assert_eq!(plan(&approval(Some(status)), true, at(now)), expected, "{status} at {now}");
        }
    }
}
