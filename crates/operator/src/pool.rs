//! Keeps each template's warm pods, and its status.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::json;
use thimble_model::resources::{Cause, Condition, Problem, READY, SandboxTemplate, SandboxTemplateStatus};
use thimble_runtime::cluster::{ApiError, Key, SandboxPod};

use super::{
    Operator,
    manifests::{Blueprint, Shape},
    queue::Outcome,
    statuses,
};

/// A pod that the kubelet rejects, or that crashes, holds its place this long, so that pods are not made without pause.
const FAILURE_PAUSE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(5);

impl Operator {
    pub(super) fn blueprint(&self, template: &SandboxTemplate, shape: Shape<'_>) -> Result<Blueprint, Problem> {
        Blueprint::new(template, shape, &self.args.pods, &self.cluster.protected, self.cluster.egress_address)
    }

    /// Under a policy that is missing or invalid, every call is denied.
    pub(super) fn check_policy(&self, namespace: &str, name: &str) -> Result<(), Problem> {
        self.command_policies
            .usable(namespace, name)
            .map(drop)
            .map_err(|why| Cause::PolicyUnusable.because(format!("The policy {name} denies every call: {why}.")))
    }
}

pub fn rejection(error: &ApiError) -> Problem {
    let cause = if error.to_string().contains("exceeded quota") { Cause::QuotaExceeded } else { Cause::PodRejected };
    cause.because(format!("Kubernetes refuses the pod: {error}"))
}

fn has_failed(pod: &SandboxPod) -> bool {
    pod.ended || pod.restarts > 0
}

/// The pods to delete. Pods that cannot start keep their places, so they cause no churn.
fn surplus(
    mut pods: Vec<Arc<SandboxPod>>,
    revision: Option<&str>,
    size: usize,
    now: Timestamp,
) -> Vec<Arc<SandboxPod>> {
    pods.retain(|pod| pod.deleted_at.is_none());
    pods.sort_by_key(|pod| (!pod.is_usable(), pod.created_at));
    let (mut kept, mut surplus): (Vec<_>, Vec<_>) = pods.into_iter().partition(|pod| {
        Some(pod.revision.as_str()) == revision && !(has_failed(pod) && now > pod.created_at + FAILURE_PAUSE)
    });
    surplus.extend(kept.drain(size.min(kept.len())..));
    surplus
}

pub async fn reconcile(operator: Arc<Operator>, key: Key) -> Outcome {
    let (cluster, now) = (&operator.cluster, Timestamp::now());
    statuses::report_unreadable(&cluster.templates, &key).await?;
    let template = cluster.templates.get(&key).filter(|template| template.metadata.deletion_timestamp.is_none());
    let blueprint = template.as_ref().map(|template| operator.blueprint(template, Shape::of(template)));
    let wanted = template.as_ref().zip(blueprint.as_ref().and_then(|blueprint| blueprint.as_ref().ok()));
    let size = wanted
        .filter(|(template, _)| template.spec.workspace.volume_claim.is_none())
        .map_or(0, |(template, _)| template.spec.warm);

    let pool = || cluster.pods.find(&SandboxPod::in_pool(&key));
    for pod in surplus(pool(), wanted.map(|(_, blueprint)| blueprint.revision.as_str()), size, now) {
        // It may be claimed at this very moment.
        cluster.pods.delete_unchanged(&pod.key(), &pod.uid, &pod.version).await?;
    }
    // One that changed just now was not deleted, and keeps its place until the next pass.
    let missing = size.saturating_sub(pool().iter().filter(|pod| pod.deleted_at.is_none()).count());
    let mut problem = blueprint.as_ref().and_then(|blueprint| blueprint.as_ref().err().cloned());
    for (template, blueprint) in wanted.into_iter().cycle().take(missing) {
        match cluster.pods.create(&key.0, &blueprint.warm_pod(template, &operator.term)).await {
            Ok(_) => {}
            Err(error) if error.is_definite() => {
                problem = Some(rejection(&error));
                break;
            }
            Err(error) => {
                // It may have been made after all, and the watch needs time to say so.
                tokio::time::sleep(RETRY).await;
                return Err(error.into());
            }
        }
    }

    let Some(template) = &template else { return Ok(None) };
    let pods: Vec<_> = pool().into_iter().filter(|pod| pod.deleted_at.is_none()).collect();
    let problem = problem
        .or_else(|| pods.iter().find_map(|pod| pod.start_problem.clone().or_else(|| operator.findings.problem(pod))));
    let needs_retry = problem.is_some() || pods.iter().any(|pod| has_failed(pod));
    let problem = problem.or_else(|| operator.check_policy(&key.0, &template.spec.policy).err());
    let (old, generation) = (template.status.clone().unwrap_or_default(), template.metadata.generation);
    let status = SandboxTemplateStatus {
        warm: pods.iter().filter(|pod| pod.is_usable() && !pod.is_faulty()).count().try_into().ok(),
        observed_generation: generation,
        conditions: vec![Condition::new(READY, problem.as_ref(), generation, &old.conditions, now)],
    };
    if status != old {
        statuses::ignore_gone(cluster.templates.patch_status(&key, &json!({"status": status})).await)?;
    }
    Ok(needs_retry.then_some(RETRY))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replaces_outdated_pods_but_not_those_that_cannot_start() {
        let now = Timestamp::UNIX_EPOCH + Duration::from_secs(100);
        let pod = |name: &str, revision: &str| SandboxPod {
            name: name.into(),
            revision: revision.into(),
            created_at: now,
            ..SandboxPod::default()
        };
        let pods = [
            pod("outdated", "old"),
            SandboxPod { start_problem: Some(Cause::Unschedulable.because("full")), ..pod("stuck", "new") },
            SandboxPod { ended: true, ..pod("just rejected", "new") },
            SandboxPod { ended: true, created_at: Timestamp::UNIX_EPOCH, ..pod("long dead", "new") },
            SandboxPod { restarts: 2, created_at: Timestamp::UNIX_EPOCH, ..pod("crashing", "new") },
            SandboxPod { deleted_at: Some(now), ..pod("leaving", "new") },
        ];
        let outcome = |size| {
            let surplus = surplus(pods.iter().cloned().map(Arc::new).collect(), Some("new"), size, now);
            surplus.iter().map(|pod| pod.name.clone()).collect::<Vec<_>>().join(", ")
        };
        assert_eq!(outcome(3), "long dead, crashing, outdated");
        assert_eq!(outcome(1), "long dead, crashing, outdated, just rejected");
    }
}
