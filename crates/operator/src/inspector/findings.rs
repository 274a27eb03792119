//! What the inspector remembers: which pods fail their inspection, and which addresses were in use a moment ago.

use std::{collections::HashMap, net::IpAddr, time::Duration};

use parking_lot::Mutex;
use thimble_model::resources::{Cause, Problem};
use thimble_runtime::cluster::{Change, SandboxPod};
use tokio::time::Instant;

/// Network plugins take a moment to isolate a new pod, so a failure is reported only once it has lasted this long.
const REPORT_AFTER: Duration = Duration::from_secs(6);
/// For this long after a pod gives up an address, that pod's rules may still be what isolates the address. A probe of
/// the next pod to have it would pass for the wrong reason.
const ADDRESS_COOLDOWN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Findings {
    /// By pod UID.
    failures: Mutex<HashMap<String, Failure>>,
    /// When the cooldown of each address ends.
    cooldowns: Mutex<HashMap<IpAddr, Instant>>,
}

struct Failure {
    problem: Problem,
    /// Since when inspections have failed with this problem's cause.
    since: Instant,
}

impl Failure {
    fn is_lasting(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.since) > REPORT_AFTER
    }
}

impl Findings {
    /// Why the pod fails its inspection, if that is worth reporting yet.
    pub fn problem(&self, pod: &SandboxPod, now: Instant) -> Option<Problem> {
        let failures = self.failures.lock();
        let failure = failures.get(&pod.uid)?;
        // A slow plugin does not explain a pod that was isolated before, so that is reported at once.
        let has_lost_isolation = pod.daemon().is_some() && failure.problem.cause == Cause::NotIsolated;
        (has_lost_isolation || failure.is_lasting(now)).then(|| failure.problem.clone())
    }

    pub fn count_unisolated(&self, now: Instant) -> usize {
        let failures = self.failures.lock();
        let lasting = failures.values().filter(|failure| failure.is_lasting(now));
        lasting.filter(|failure| failure.problem.cause == Cause::NotIsolated).count()
    }

    /// Returns for how long the pod has been failing with this cause.
    pub(super) fn record_failure(&self, pod: &SandboxPod, problem: Problem, now: Instant) -> Duration {
        let mut failures = self.failures.lock();
        let earlier = failures.get(&pod.uid).filter(|earlier| earlier.problem.cause == problem.cause);
        let since = earlier.map_or(now, |earlier| earlier.since);
        failures.insert(pod.uid.clone(), Failure { problem, since });
        now.saturating_duration_since(since)
    }

    pub(super) fn clear_failure(&self, pod: &SandboxPod) {
        self.failures.lock().remove(&pod.uid);
    }

    /// How long a new pod with this address must wait for its first inspection.
    pub(super) fn cooldown_left(&self, address: IpAddr, now: Instant) -> Option<Duration> {
        let ends_at = *self.cooldowns.lock().get(&address)?;
        (ends_at > now).then(|| ends_at - now)
    }

    pub fn pod_changed(&self, change: &Change<'_, SandboxPod>, now: Instant) {
        let old_address = change.old.and_then(|old| old.address);
        let new_address = change.new.and_then(|new| new.address);
        if old_address != new_address {
            let mut cooldowns = self.cooldowns.lock();
            cooldowns.retain(|_, ends_at| *ends_at > now);
            // Taking over an address restarts its cooldown: the plugin is as slow to add the new pod's rules as it is
            // to remove the old pod's.
            let reused_address = new_address.filter(|address| cooldowns.contains_key(address));
            for address in old_address.into_iter().chain(reused_address) {
                cooldowns.insert(address, now + ADDRESS_COOLDOWN);
            }
        }
        if let Some(old) = change.old
            && change.new.is_none()
        {
            self.clear_failure(old);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::usable_pod;

    #[test]
    fn a_failure_is_reported_once_it_lasts_or_at_once_if_isolation_was_lost() {
        let start = Instant::now();
        let inspected = usable_pod("p");
        let new = SandboxPod { inspection: None, ..usable_pod("p") };
        for (pod, cause, seconds, is_reported) in [
            (&new, Cause::NotIsolated, 6, false),
            (&new, Cause::NotIsolated, 7, true),
            (&new, Cause::Starting, 7, true),
            (&inspected, Cause::Starting, 0, false),
            (&inspected, Cause::NotIsolated, 0, true),
        ] {
            let findings = Findings::default();
            let problem = cause.because("it failed");
            findings.record_failure(pod, problem.clone(), start);
            let reported = findings.problem(pod, start + Duration::from_secs(seconds));
            assert_eq!(reported, is_reported.then_some(problem), "after {seconds} s");
        }
    }

    #[test]
    fn a_pod_waits_for_its_inspection_only_if_its_address_was_just_given_up() {
        let start = Instant::now();
        let pod = usable_pod("p");
        let key = pod.key();
        for (reused_after, expected) in [(0, Some(ADDRESS_COOLDOWN)), (4, Some(ADDRESS_COOLDOWN)), (5, None)] {
            let findings = Findings::default();
            let now = start + Duration::from_secs(reused_after);
            findings.pod_changed(&Change { key: &key, old: Some(&pod), new: None }, start);
            findings.pod_changed(&Change { key: &key, old: None, new: Some(&pod) }, now);
            assert_eq!(findings.cooldown_left(pod.address.unwrap(), now), expected, "after {reused_after} s");
        }
    }
}
