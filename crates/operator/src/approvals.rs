//! Announces pending approvals to a webhook, expires them, and removes them once they are of no more use.

use std::{path::PathBuf, sync::Arc, time::Duration};

use aws_lc_rs::hmac;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;
use thimble_audit::{AuditSender, Record};
use thimble_model::resources::{ApprovalState, SandboxApproval, SandboxApprovalSpec};
use thimble_runtime::cluster::{ApiError, Cache, Key};

use crate::queue::{Outcome, Reconciler};

/// How long a finished approval can still be looked at. The audit trail keeps it for longer.
const RETENTION: Duration = Duration::from_hours(1);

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
        let Some(approval) = self.approvals.get(key) else { return Ok(None) };
        match plan(&approval, self.announcer.is_some(), Timestamp::now()) {
            Step::Keep => {}
            Step::MarkPending => {
                self.patch_status(&approval, json!({"state": ApprovalState::Pending})).await?;
            }
            Step::Announce => {
                if let Some(announcer) = &self.announcer {
                    // The queue retries a failure, for as long as the approval is pending.
                    announcer.announce(&approval).await?;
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
}

impl Announcer {
    pub fn new(webhook: &Webhook) -> anyhow::Result<Option<Self>> {
        let http = thimble_runtime::https::client(webhook.approval_webhook_ca.as_deref())?;
        let Some(url) = webhook.approval_webhook_url.clone() else { return Ok(None) };
        let Some(key_file) = webhook.approval_webhook_key.clone() else { return Ok(None) };
        Ok(Some(Self { http, url, key_file }))
    }

    async fn announce(&self, approval: &SandboxApproval) -> anyhow::Result<()> {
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
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        let status = response.status();
        anyhow::ensure!(status.is_success(), "the approval webhook answered {status}");
        Ok(())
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
