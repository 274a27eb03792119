//! What a session and its sub-agents have used, and whether they are paused: what the session's annotation says, and
//! what this replica has yet to add to it.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;
use thimble_model::resources::SandboxSession;
use thimble_runtime::cluster::{ApiError, Cluster, Key};

use super::Meter;

/// Usage is saved at once when it reaches one part in so many of a budget, and otherwise after `MAX_DELAY`.
const URGENT_SHARE: u64 = 100;
const MAX_DELAY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Used {
    pub commands: u64,
    pub run_millis: u64,
    pub bytes_written: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Entry {
    #[serde(flatten)]
    used: Used,
    #[serde(skip_serializing_if = "Option::is_none")]
    paused_until: Option<Timestamp>,
}

type Entries = BTreeMap<String, Entry>;

/// What counts towards the circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Incident {
    Denial,
    Timeout,
    Failure,
}

#[derive(Default)]
pub struct Ledger {
    saved: Entries,
    /// The resource version that `saved` was read from.
    saved_version: u64,
    unsaved: Entries,
    /// While a save is on its way, a session that already includes it may be seen, and must not be counted twice.
    is_saving: bool,
    save_by: Option<Instant>,
    incidents: HashMap<(String, Incident), VecDeque<Instant>>,
}

impl Used {
    fn combine(self, other: Self, how: fn(u64, u64) -> u64) -> Self {
        Self {
            commands: how(self.commands, other.commands),
            run_millis: how(self.run_millis, other.run_millis),
            bytes_written: how(self.bytes_written, other.bytes_written),
        }
    }

    /// The budget that has no room for `more`. Run time is known only afterwards, so it stops the next command.
    pub fn lacks(self, more: Self, budget: Self) -> Option<String> {
        let after = self.combine(more, u64::saturating_add);
        if more.commands > 0 && after.commands > budget.commands {
            Some(format!("{} commands", budget.commands))
        } else if more.commands > 0 && self.run_millis >= budget.run_millis {
            Some(format!("{:?} of run time", Duration::from_millis(budget.run_millis)))
        } else {
            (more.bytes_written > 0 && after.bytes_written > budget.bytes_written)
                .then(|| format!("{} bytes written", budget.bytes_written))
        }
    }
}

fn read(session: &SandboxSession) -> Entries {
    let text = session.annotations().get(SandboxSession::USAGE);
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

impl Ledger {
    fn catch_up(&mut self, session: &SandboxSession) {
        let version =
            session.metadata.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or(0);
        if version > self.saved_version && !self.is_saving {
            self.saved = read(session);
            self.saved_version = version;
        }
    }

    fn entries(&self, name: &str) -> impl Iterator<Item = &Entry> {
        self.saved.get(name).into_iter().chain(self.unsaved.get(name))
    }

    pub fn used(&mut self, session: &SandboxSession, name: &str) -> Used {
        self.catch_up(session);
        self.entries(name).fold(Used::default(), |sum, entry| sum.combine(entry.used, u64::saturating_add))
    }

    /// Says whether it should be saved at once.
    pub fn add(&mut self, name: &str, amount: Used, budget: Used) -> bool {
        let used = &mut self.unsaved.entry(name.to_owned()).or_default().used;
        *used = used.combine(amount, u64::saturating_add);
        let is_urgent = used.commands > budget.commands / URGENT_SHARE
            || used.run_millis > budget.run_millis / URGENT_SHARE
            || used.bytes_written > budget.bytes_written / URGENT_SHARE;
        self.save_within(if is_urgent { Duration::ZERO } else { MAX_DELAY });
        is_urgent
    }

    fn save_within(&mut self, delay: Duration) {
        let deadline = Instant::now() + delay;
        self.save_by = Some(self.save_by.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    pub fn is_due(&self, even_if_early: bool) -> bool {
        self.save_by.is_some_and(|deadline| even_if_early || deadline <= Instant::now())
    }

    /// How much longer the agent is paused, by its own breaker or the session's.
    pub fn pause(&mut self, session: &SandboxSession, agent: &str, now: Timestamp) -> Option<Duration> {
        self.catch_up(session);
        let until = self.entries(agent).chain(self.entries("")).filter_map(|entry| entry.paused_until).max()?;
        until.duration_since(now).try_into().ok()
    }

    /// Says whether this tripped the breaker.
    pub fn note_incident(
        &mut self,
        agent: &str,
        incident: Incident,
        limits: &thimble_policy::Brakes,
        at: Instant,
        now: Timestamp,
    ) -> bool {
        let threshold = match incident {
            Incident::Denial => Some(limits.denials),
            Incident::Timeout => Some(limits.timeouts),
            Incident::Failure => limits.failures,
        };
        let Some(threshold) = threshold else { return false };
        let times = self.incidents.entry((agent.to_owned(), incident)).or_default();
        times.retain(|&time| at.duration_since(time) < limits.within);
        times.push_back(at);
        let trips = times.len() >= threshold as usize;
        if trips {
            self.incidents.retain(|(name, _), _| name != agent);
            self.unsaved.entry(agent.to_owned()).or_default().paused_until = now.checked_add(limits.cooldown).ok();
            self.save_within(Duration::ZERO);
        }
        trips
    }
}

impl Meter {
    /// Adds what is unsaved to the annotation, with a precondition, since other replicas add theirs.
    pub async fn save(&self, cluster: &Cluster, session_uid: &str, resume: Option<&str>) -> Result<(), ApiError> {
        let _only_one = self.saving.lock().await;
        let sent = {
            let mut ledger = self.ledger.lock();
            ledger.is_saving = true;
            ledger.save_by = None;
            ledger.unsaved.clone()
        };
        let outcome = write(cluster, session_uid, &sent, resume).await;
        let mut ledger = self.ledger.lock();
        ledger.is_saving = false;
        if outcome.is_err() {
            ledger.save_within(Duration::from_secs(2));
            return outcome;
        }
        for (name, sent) in sent {
            let entry = ledger.unsaved.entry(name).or_default();
            entry.used = entry.used.combine(sent.used, u64::saturating_sub);
            entry.paused_until.take_if(|until| Some(*until) == sent.paused_until);
        }
        if let Some(session) = cluster.session(session_uid) {
            ledger.catch_up(&session);
        }
        Ok(())
    }
}

async fn write(cluster: &Cluster, session_uid: &str, unsaved: &Entries, resume: Option<&str>) -> Result<(), ApiError> {
    while let Some(session) = cluster.session(session_uid) {
        let mut entries = read(&session);
        for (name, more) in unsaved {
            let entry = entries.entry(name.clone()).or_default();
            *entry = Entry {
                used: entry.used.combine(more.used, u64::saturating_add),
                paused_until: entry.paused_until.max(more.paused_until),
            };
        }
        if let Some(entry) = resume.and_then(|agent| entries.get_mut(agent)) {
            entry.paused_until = None;
        }
        let patch = json!({"metadata": {"annotations": {SandboxSession::USAGE: json!(entries).to_string()}}});
        let key = Key::of(&session.metadata);
        let version = session.resource_version().unwrap_or_default();
        if cluster.sessions.patch_unchanged(&key, &version, patch).await?.is_some() {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use thimble_model::testing::session;
    use thimble_policy::{Policies, Policy};

    use super::{
        Incident::{Denial, Failure, Timeout},
        *,
    };

    const BUDGET: Used = used(1000, 1000, 1000);

    const fn used(commands: u64, run_millis: u64, bytes_written: u64) -> Used {
        Used { commands, run_millis, bytes_written }
    }

    fn saved(version: u32, commands: u32) -> SandboxSession {
        let mut session = session("", "");
        session.metadata.resource_version = Some(version.to_string());
        session.annotations_mut().insert(SandboxSession::USAGE.into(), json!({"": {"commands": commands}}).to_string());
        session
    }

    #[test]
    fn a_spent_budget_stops_only_the_work_that_would_draw_on_it() {
        let command = used(1, 0, 0);
        for (before, more, expected) in [
            (used(999, 999, 1000), command, None),
            (used(1000, 0, 0), command, Some("1000 commands")),
            (used(0, 1000, 0), command, Some("1s of run time")),
            (used(1000, 1000, 990), used(0, 0, 10), None),
            (used(0, 0, 990), used(0, 0, 11), Some("1000 bytes written")),
            (used(0, 0, 1), used(0, 0, u64::MAX), Some("1000 bytes written")),
            (used(1000, 1000, 1000), used(0, 5000, 0), None),
        ] {
            assert_eq!(before.lacks(more, BUDGET).as_deref(), expected, "{more:?} after {before:?}");
        }
    }

    #[test]
    fn usage_is_the_newest_saved_count_plus_what_this_replica_has_not_saved() {
        let mut ledger = Ledger::default();
        ledger.add("", used(2, 0, 0), BUDGET);
        for (session, is_saving, expected) in [
            (saved(5, 10), false, 12),
            (saved(4, 7), false, 12),
            (saved(6, 20), false, 22),
            // This may already include the two that are being saved.
            (saved(7, 22), true, 22),
        ] {
            ledger.is_saving = is_saving;
            assert_eq!(ledger.used(&session, "").commands, expected);
        }
    }

    #[test]
    fn usage_is_saved_at_once_from_a_hundredth_of_any_budget() {
        for (amount, is_urgent) in
            [(used(10, 10, 10), false), (used(11, 0, 0), true), (used(0, 11, 0), true), (used(0, 0, 11), true)]
        {
            let mut ledger = Ledger::default();
            assert_eq!(ledger.add("", amount, BUDGET), is_urgent, "{amount:?}");
            assert_eq!(ledger.is_due(false), is_urgent, "{amount:?}");
        }
    }

    #[test]
    fn the_breaker_trips_on_enough_incidents_of_one_kind_and_agent_within_the_window() {
        let defaults = Policies::new(Policy::refusing("p", "").into(), Vec::new()).limits().brakes;
        let limits = thimble_policy::Brakes {
            denials: 2,
            timeouts: 2,
            failures: None,
            within: Duration::from_secs(10),
            cooldown: Duration::from_secs(30),
            ..defaults
        };
        // Each incident is its agent, its kind and its second. The empty name is the session's backend.
        for (incidents, paused) in [
            ([("a", Denial, 0), ("a", Denial, 9)], &["a"][..]),
            ([("", Timeout, 0), ("", Timeout, 9)], &["", "a", "b"]),
            ([("a", Denial, 0), ("a", Denial, 10)], &[]),
            ([("a", Denial, 0), ("b", Denial, 1)], &[]),
            ([("a", Denial, 0), ("a", Timeout, 1)], &[]),
            ([("a", Failure, 0), ("a", Failure, 1)], &[]),
        ] {
            let mut ledger = Ledger::default();
            let start = Instant::now();
            for (agent, kind, second) in incidents {
                ledger.note_incident(agent, kind, &limits, start + Duration::from_secs(second), Timestamp::UNIX_EPOCH);
            }
            let mut paused_at = |second| {
                let mut agents = vec!["", "a", "b"];
                agents.retain(|agent| ledger.pause(&session("", ""), agent, Timestamp::constant(second, 0)).is_some());
                agents
            };
            assert_eq!(paused_at(29), paused, "{incidents:?}");
            assert!(paused_at(31).is_empty(), "{incidents:?}");
        }
    }
}
