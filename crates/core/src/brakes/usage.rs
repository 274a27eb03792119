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

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Trouble {
    Denial,
    Timeout,
    Failure,
}

#[derive(Default)]
pub struct Ledger {
    /// With the resource version that it was read from.
    saved: (u64, Entries),
    unsaved: Entries,
    /// While a save is on its way, a session that already includes it may be seen, and must not be counted twice.
    is_saving: bool,
    save_by: Option<Instant>,
    troubles: HashMap<(String, Trouble), VecDeque<Instant>>,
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
    session
        .annotations()
        .get(SandboxSession::USAGE)
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default()
}

impl Ledger {
    fn catch_up(&mut self, session: &SandboxSession) {
        let version =
            session.metadata.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or(0);
        if version > self.saved.0 && !self.is_saving {
            self.saved = (version, read(session));
        }
    }

    fn entries(&self, name: &str) -> impl Iterator<Item = &Entry> {
        self.saved.1.get(name).into_iter().chain(self.unsaved.get(name))
    }

    pub fn used(&mut self, session: &SandboxSession, name: &str) -> Used {
        self.catch_up(session);
        self.entries(name).fold(Used::default(), |sum, entry| sum.combine(entry.used, u64::saturating_add))
    }

    /// Says whether it should be saved at once.
    pub fn add(&mut self, name: &str, amount: Used, budget: Used) -> bool {
        let used = &mut self.unsaved.entry(name.to_owned()).or_default().used;
        *used = used.combine(amount, u64::saturating_add);
        let is_urgent = used.combine(budget, |used, budget| u64::from(used > budget / URGENT_SHARE)) != Used::default();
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
    pub fn pause(&mut self, session: &SandboxSession, agent: &str) -> Option<Duration> {
        self.catch_up(session);
        let until = self.entries(agent).chain(self.entries("")).filter_map(|entry| entry.paused_until).max()?;
        until.duration_since(Timestamp::now()).try_into().ok()
    }

    pub fn note_trouble(
        &mut self,
        agent: &str,
        trouble: Trouble,
        limits: &thimble_policy::Brakes,
        at: Instant,
        now: Timestamp,
    ) -> bool {
        let threshold = match trouble {
            Trouble::Denial => Some(limits.denials),
            Trouble::Timeout => Some(limits.timeouts),
            Trouble::Failure => limits.failures,
        };
        let Some(threshold) = threshold else { return false };
        let times = self.troubles.entry((agent.to_owned(), trouble)).or_default();
        times.retain(|&time| at.duration_since(time) < limits.within);
        times.push_back(at);
        let trips = times.len() >= threshold as usize;
        if trips {
            self.troubles.retain(|(name, _), _| name != agent);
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
            (ledger.is_saving, ledger.save_by) = (true, None);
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
        cluster.session(session_uid).inspect(|session| ledger.catch_up(session));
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
        let (key, version) = (Key::of(&session.metadata), session.resource_version().unwrap_or_default());
        if cluster.sessions.patch_unchanged(&key, &version, patch).await?.is_some() {
            break;
        }
    }
    Ok(())
}
