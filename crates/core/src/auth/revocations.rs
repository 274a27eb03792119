//! How often the tokens of a session's sub-agents have been revoked.
//!
//! A token holds the count at its issue, and is dead once the count is higher. Unlike a time, that cannot be wrong
//! because two replicas' clocks differ.

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use thimble_model::resources::SandboxSession;

/// The annotation must stay small.
const MAX_NAMES: usize = 512;

#[derive(Default, Serialize, Deserialize)]
pub struct Revocations {
    /// For the agents that have no count of their own.
    all: u64,
    agents: BTreeMap<String, u64>,
}

impl Revocations {
    /// `None` if the annotation cannot be read.
    pub fn of(session: &SandboxSession) -> Option<Self> {
        let text = session.annotations().get(SandboxSession::REVOCATIONS);
        text.map_or(Some(Self::default()), |text| serde_json::from_str(text).ok())
    }

    pub fn count(&self, agent: &str) -> u64 {
        self.agents.get(agent).copied().unwrap_or(self.all)
    }

    /// False if there is no room for another name.
    pub fn revoke(&mut self, agent: &str) -> bool {
        let has_room = self.agents.len() < MAX_NAMES || self.agents.contains_key(agent);
        if has_room {
            self.agents.insert(agent.to_owned(), self.count(agent) + 1);
        }
        has_room
    }

    pub fn revoke_all(&mut self) {
        self.all = std::mem::take(&mut self.agents).into_values().fold(self.all, u64::max) + 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revocation_raises_the_count_of_exactly_those_that_it_names() {
        let mut known = Revocations::default();
        let counts = |known: &Revocations| ["a", "b"].map(|agent| known.count(agent));
        assert!(known.revoke("a") && known.revoke("a"));
        assert_eq!(counts(&known), [2, 0]);
        known.revoke_all();
        assert_eq!(counts(&known), [3, 3]);
        assert!(known.revoke("b"));
        assert_eq!(counts(&known), [3, 4]);
    }
}
