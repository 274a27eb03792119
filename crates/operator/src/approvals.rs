//! Announces pending approvals to a webhook, expires them, and removes them once they are of no more use.

use std::{path::PathBuf, sync::Arc, time::Duration};

use aws_lc_rs::hmac;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;
use thimble_audit::Record;
use thimble_model::resources::{ApprovalState, SandboxApproval, SandboxApprovalSpec};
use thimble_runtime::cluster::Key;

use super::{Operator, queue::Outcome, statuses::ignore_gone};

/// How long a finished approval can still be looked at. The audit trail keeps it for longer.
const KEEP: Duration = Duration::from_hours(1);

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
    pub approval_webhook_ca: Option<String>,
}

pub async fn reconcile(operator: Arc<Operator>, key: Key) -> Outcome {
    let Some(approval) = operator.approvals.get(&key) else { return Ok(None) };
    let (now, decision) = (Timestamp::now(), approval.decision());
    let (state, until) = (approval.state(now), |time: Timestamp| Duration::try_from(time.duration_since(now)).ok());
    let version = approval.resource_version();
    let mut status = json!({"state": state});
    match state {
        // It holds for as long as its session, which owns it.
        _ if !approval.granted_rules().is_empty() => return Ok(None),
        ApprovalState::Expired if decision.state != state => {}
        ApprovalState::Pending if approval.status.is_none() => {}
        ApprovalState::Pending if !decision.announced && announce(&operator, &approval).await? => {
            status["announced"] = json!(true)
        }
        ApprovalState::Pending | ApprovalState::Approved => return Ok(until(approval.spec.expires_at)),
        ApprovalState::Used | ApprovalState::Rejected | ApprovalState::Expired => {
            let ended_at = decision.delivered_at.unwrap_or(approval.spec.expires_at);
            let Some(wait) = until(ended_at.max(decision.revoked_at.unwrap_or_default()) + KEEP) else {
                operator.approvals.delete(&key, &approval.uid().unwrap_or_default(), None).await?;
                return Ok(None);
            };
            return Ok(Some(wait));
        }
    }
    match operator
        .approvals
        .patch_status(&key, &json!({"metadata": {"resourceVersion": version}, "status": status}))
        .await
    {
        Ok(_) if state == ApprovalState::Expired => operator.audit.send(Record::approval(&approval, "expired")),
        Err(error) if error.is_conflict() => {}
        outcome => ignore_gone(outcome)?,
    }
    Ok(None)
}

/// Says whether there is a webhook. A failure is retried, for as long as the approval is pending.
async fn announce(operator: &Operator, approval: &SandboxApproval) -> anyhow::Result<bool> {
    let Webhook { approval_webhook_url: Some(url), approval_webhook_key: Some(key), .. } = &operator.args.webhook
    else {
        return Ok(false);
    };
    let spec = SandboxApprovalSpec { sealed: String::new(), ..approval.spec.clone() };
    let body = json!({"event": "approval.pending", "id": approval.name_any(), "approval": spec}).to_string();
    let time = Timestamp::now().as_second();
    let key = hmac::Key::new(hmac::HMAC_SHA256, tokio::fs::read(key).await?.trim_ascii());
    let signature = hex::encode(hmac::sign(&key, format!("{time}.{body}").as_bytes()));
    let request = operator
        .http
        .post(url)
        .header("content-type", "application/json")
        .header("thimble-signature", format!("t={time},v1={signature}"));
    let status = request.body(body).send().await.map_err(reqwest::Error::without_url)?.status();
    anyhow::ensure!(status.is_success(), "the approval webhook answered {status}");
    Ok(true)
}
