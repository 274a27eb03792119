//! Keeps each template's pool of warm pods, and the template's status.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::json;
use thimble_model::resources::{Condition, Problem, READY, SandboxTemplate, SandboxTemplateStatus};
use thimble_runtime::cluster::{ApiError, Cache, Cluster, CompiledPolicy, Key, SandboxPod};
use tokio::time::Instant;

use crate::{
    api::{ignore_not_found, pod_rejection, report_unreadable},
    inspector::Findings,
    manifests::{Blueprint, PodSettings, Shape},
    policies::policy_problem,
    queue::{Outcome, Reconciler},
};

/// A pod that the kubelet rejects, or that crashes, is replaced only once it is this old. Otherwise a broken template
/// would have pods made in a tight loop.
const MIN_AGE_TO_REPLACE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(5);

pub struct PoolReconciler {
    pub cluster: Arc<Cluster>,
    pub command_policies: Arc<Cache<CompiledPolicy>>,
    pub findings: Arc<Findings>,
    pub pod_settings: PodSettings,
    pub term: String,
}

impl Reconciler for PoolReconciler {
    const KIND: &'static str = "template";

    async fn reconcile(&self, key: &Key) -> Outcome {
        let cluster = &self.cluster;
        let now = Timestamp::now();
        report_unreadable(&cluster.templates, key).await?;
        let template = cluster.templates.get(key).filter(|template| template.metadata.deletion_timestamp.is_none());
        let Some(template) = template else {
            self.delete_surplus(key, None, 0, now).await?;
            return Ok(None);
        };
        let shape = Shape::of(&template);
        let blueprint =
            Blueprint::new(&template, shape, &self.pod_settings, &cluster.protected, cluster.egress_address);
        let problem = match blueprint {
            Ok(blueprint) => self.resize(key, &template, &blueprint, now).await?,
            Err(invalid) => {
                self.delete_surplus(key, None, 0, now).await?;
                Some(invalid)
            }
        };
        self.write_status(key, &template, problem, now).await
    }
}

impl PoolReconciler {
    /// The pool's pods, without those that are being deleted.
    fn pods(&self, key: &Key) -> Vec<Arc<SandboxPod>> {
        let mut pods = self.cluster.pods.find(&SandboxPod::in_pool(key));
        pods.retain(|pod| pod.deleted_at.is_none());
        pods
    }

    /// Spares a pod that has changed since it was read, because a session may have claimed it.
    async fn delete_surplus(
        &self,
        key: &Key,
        revision: Option<&str>,
        size: usize,
        now: Timestamp,
    ) -> Result<(), ApiError> {
        for pod in surplus(self.pods(key), revision, size, now) {
            self.cluster.pods.delete_unchanged(&pod.key(), &pod.uid, &pod.version).await?;
        }
        Ok(())
    }

    /// Deletes surplus pods and creates missing ones. Returns the API server's refusal of a pod, if any.
    async fn resize(
        &self,
        key: &Key,
        template: &SandboxTemplate,
        blueprint: &Blueprint,
        now: Timestamp,
    ) -> Result<Option<Problem>, ApiError> {
        let size = pool_size(template);
        self.delete_surplus(key, Some(&blueprint.revision), size, now).await?;
        // Counted afresh, since a surplus pod that was spared keeps its place until the next reconcile.
        let missing = size.saturating_sub(self.pods(key).len());
        for _ in 0..missing {
            match self.cluster.pods.create(&key.0, &blueprint.warm_pod(template, &self.term)).await {
                Ok(_) => {}
                Err(error) if error.is_definite_failure() => return Ok(Some(pod_rejection(&error))),
                Err(error) => {
                    // The pod may have been created after all. Give the watch time to show it before counting again.
                    tokio::time::sleep(RETRY).await;
                    return Err(error);
                }
            }
        }
        Ok(None)
    }

    async fn write_status(
        &self,
        key: &Key,
        template: &SandboxTemplate,
        problem: Option<Problem>,
        now: Timestamp,
    ) -> Outcome {
        let pods = self.pods(key);
        let problem = problem.or_else(|| pods.iter().find_map(|pod| self.pod_problem(pod)));
        // A problem with the policy needs no retry, because a change to the policy queues the template.
        let needs_retry = problem.is_some() || pods.iter().any(|pod| has_failed(pod));
        let problem = problem.or_else(|| policy_problem(&self.command_policies, &key.0, &template.spec.policy));
        let old = template.status.clone().unwrap_or_default();
        let generation = template.metadata.generation;
        let warm = pods.iter().filter(|pod| pod.is_usable() && !pod.has_crashed_or_cannot_start()).count();
        let status = SandboxTemplateStatus {
            warm: warm.try_into().ok(),
            observed_generation: generation,
            conditions: vec![Condition::new(READY, problem.as_ref(), generation, &old.conditions, now)],
        };
        if status != old {
            ignore_not_found(self.cluster.templates.patch_status(key, &json!({"status": status})).await)?;
        }
        Ok(needs_retry.then_some(RETRY))
    }

    fn pod_problem(&self, pod: &SandboxPod) -> Option<Problem> {
        pod.start_problem.clone().or_else(|| self.findings.problem(pod, Instant::now()))
    }
}

/// A pod with a volume claim is made for its session, so such a template has no warm pods.
fn pool_size(template: &SandboxTemplate) -> usize {
    if template.spec.workspace.volume_claim.is_some() { 0 } else { template.spec.warm }
}

fn has_failed(pod: &SandboxPod) -> bool {
    pod.ended || pod.restarts > 0
}

/// The pods to delete: those of another revision, those that have failed, and those beyond `size`. Usable pods are kept
/// first, then older ones. A pod that cannot start keeps its place, since its replacement would not start either.
/// A template that is gone or invalid has no revision.
fn surplus(
    mut pods: Vec<Arc<SandboxPod>>,
    revision: Option<&str>,
    size: usize,
    now: Timestamp,
) -> Vec<Arc<SandboxPod>> {
    pods.sort_by_key(|pod| (!pod.is_usable(), pod.created_at));
    let is_worth_keeping = |pod: &Arc<SandboxPod>| {
        let needs_replacing = has_failed(pod) && now > pod.created_at + MIN_AGE_TO_REPLACE;
        Some(pod.revision.as_str()) == revision && !needs_replacing
    };
    let (worth_keeping, mut surplus): (Vec<_>, Vec<_>) = pods.into_iter().partition(is_worth_keeping);
    surplus.extend(worth_keeping.into_iter().skip(size));
    surplus
}

/// The pod of a pool that a session should get, if any will do. One that is still starting is better than none, since
/// it is further along than a new one would be.
pub fn best_warm_pod(pool: impl Iterator<Item = Arc<SandboxPod>>, revision: &str) -> Option<Arc<SandboxPod>> {
    pool.filter(|pod| pod.revision == revision && !pod.is_terminating_or_ended() && !pod.has_crashed_or_cannot_start())
        .min_by_key(|pod| (!pod.is_usable(), pod.start_problem.is_some(), pod.created_at))
}

#[cfg(test)]
mod tests {
    use thimble_model::{resources::Cause, testing::template};

    use super::*;
    use crate::testing::usable_pod;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// A pod in the state that its name describes. The tests run at second 100.
    fn pod(name: &str) -> Arc<SandboxPod> {
        let ready = SandboxPod { revision: "new".into(), created_at: at(90), ..usable_pod(name) };
        let starting = SandboxPod { inspection: None, created_at: at(80), ..ready.clone() };
        let unable_to_start = |cause: Cause| SandboxPod {
            start_problem: Some(cause.because("it cannot start")),
            created_at: at(10),
            ..starting.clone()
        };
        Arc::new(match name {
            "ready" => ready,
            "older" => SandboxPod { created_at: at(50), ..ready },
            "outdated" => SandboxPod { revision: "old".into(), ..ready },
            "deleted" => SandboxPod { deleted_at: Some(at(99)), ..ready },
            "starting" => starting,
            "unschedulable" => unable_to_start(Cause::Unschedulable),
            "no image" => unable_to_start(Cause::ImageUnavailable),
            "just rejected" => SandboxPod { ended: true, ..starting },
            "long dead" => SandboxPod { ended: true, created_at: at(0), ..starting },
            "crashing" => SandboxPod { restarts: 2, created_at: at(1), ..starting },
            _ => panic!("no pod is called {name}"),
        })
    }

    #[test]
    fn replaces_outdated_pods_but_not_those_that_cannot_start() {
        let troubled = ["outdated", "unschedulable", "just rejected", "long dead", "crashing"];
        let healthy = ["starting", "ready", "older"];
        for (pool, size, expected) in [
            (&troubled[..], 3, "outdated, long dead, crashing"),
            (&troubled[..], 1, "outdated, long dead, crashing, just rejected"),
            (&healthy[..], 3, ""),
            (&healthy[..], 2, "starting"),
            (&healthy[..], 1, "ready, starting"),
            (&healthy[..], 0, "older, ready, starting"),
        ] {
            let deleted = surplus(pool.iter().copied().map(pod).collect(), Some("new"), size, at(100));
            let names: Vec<_> = deleted.iter().map(|pod| pod.name.as_str()).collect();
            assert_eq!(names.join(", "), expected, "{size} of {pool:?}");
        }
    }

    #[test]
    fn a_session_gets_the_pod_that_is_furthest_along() {
        for (pool, expected) in [
            (vec!["starting", "ready", "older"], Some("older")),
            (vec!["unschedulable", "starting", "ready"], Some("ready")),
            (vec!["unschedulable", "starting"], Some("starting")),
            (vec!["unschedulable", "no image"], Some("unschedulable")),
            (vec!["outdated", "deleted", "no image", "just rejected", "crashing"], None),
        ] {
            let best = best_warm_pod(pool.iter().copied().map(pod), "new");
            assert_eq!(best.as_ref().map(|pod| pod.name.as_str()), expected, "{pool:?}");
        }
    }

    #[test]
    fn a_template_with_a_volume_claim_has_no_warm_pods() {
        assert_eq!(pool_size(&template("warm: 3")), 3);
        assert_eq!(pool_size(&template("warm: 3, workspace: {volumeClaim: {}}")), 0);
    }
}
