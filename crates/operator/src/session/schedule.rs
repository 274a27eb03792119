//! Decides when a working session is checkpointed or suspended, and when a failed save is retried. It does no I/O.

use std::time::Duration;

use thimble_model::{
    entitlements::{DEFAULT_CHECKPOINT_INTERVAL, Entitlements},
    resources::SaveCause,
};
use thimble_proto::internal::StatusResponse;
use tokio::time::Instant;

const MIN_RETRY: Duration = Duration::from_secs(3);
const MAX_RETRY: Duration = Duration::from_mins(5);
/// Longer than any session lasts, and short enough to add to an `Instant`.
const NEVER: Duration = Duration::from_hours(100 * 365 * 24);

#[derive(Clone, Copy)]
pub struct Intervals {
    pub idle_timeout: Duration,
    pub checkpoint: Duration,
}

impl Intervals {
    /// A session that has lost its template could not resume, so it is never suspended. It is still checkpointed.
    pub fn of(entitlements: Option<&Entitlements>) -> Self {
        match entitlements {
            Some(granted) => Self { idle_timeout: granted.idle_timeout, checkpoint: granted.checkpoint_interval },
            None => Self { idle_timeout: NEVER, checkpoint: DEFAULT_CHECKPOINT_INTERVAL },
        }
    }
}

/// What is known of a session once its daemon has been asked.
pub struct Observation {
    pub daemon: StatusResponse,
    /// Waiting for a person's decision counts as activity.
    pub awaits_approval: bool,
    pub last_save_failed: bool,
}

/// The timers of one pod.
#[derive(Clone)]
pub struct Schedule {
    pub pod_uid: String,
    /// The latest time at which the session is known to have been in use.
    active_at: Instant,
    /// When a checkpoint was last considered, whether or not one was needed.
    considered_at: Instant,
    /// The daemon's revision of the files at that time.
    saved_revision: String,
}

impl Schedule {
    /// The first checkpoint is considered earlier than usual by `head_start`.
    pub fn new(pod_uid: &str, head_start: Duration, now: Instant) -> Self {
        Self {
            pod_uid: pod_uid.to_owned(),
            active_at: now,
            considered_at: now.checked_sub(head_start).unwrap_or(now),
            saved_revision: String::new(),
        }
    }

    /// The earliest time at which a save can be due. The daemon need not be asked before then.
    pub fn next_check(&self, intervals: Intervals) -> Instant {
        let idle_at = self.active_at + intervals.idle_timeout;
        let checkpoint_at = self.considered_at + intervals.checkpoint;
        idle_at.min(checkpoint_at)
    }

    /// Returns the save that is due, if any. A checkpoint that it returns counts as made until `forget_checkpoint`.
    pub fn advance(&mut self, intervals: Intervals, seen: &Observation, now: Instant) -> Option<SaveCause> {
        let active_at = if seen.awaits_approval {
            now
        } else {
            let idle_for = Duration::try_from_secs_f64(seen.daemon.idle_seconds).unwrap_or_default();
            now.checked_sub(idle_for).map_or(self.active_at, |reported| reported.max(self.active_at))
        };
        // A frozen daemon means that a suspension was begun and not finished.
        if seen.daemon.frozen || now >= active_at + intervals.idle_timeout {
            return Some(SaveCause::Idle);
        }
        self.active_at = active_at;

        if now < self.considered_at + intervals.checkpoint && !seen.last_save_failed {
            return None;
        }
        let revision = &seen.daemon.revision;
        // An empty revision means that nothing has touched the files since the pod got them.
        let has_changed = !revision.is_empty() && *revision != self.saved_revision;
        self.considered_at = now;
        self.saved_revision.clone_from(revision);
        has_changed.then_some(SaveCause::Checkpoint)
    }

    pub fn forget_checkpoint(&mut self) {
        self.saved_revision.clear();
    }
}

/// The back-off after a failed save.
#[derive(Clone, Copy)]
pub struct Retry {
    pub at: Instant,
    pub delay: Duration,
}

impl Retry {
    /// The delay doubles with each failure, unless the save is urgent because a suspension or eviction waits for it.
    pub fn after_failure(last: Option<Self>, is_urgent: bool, now: Instant) -> Self {
        let delay = match last {
            Some(last) if !is_urgent => (last.delay * 2).min(MAX_RETRY),
            _ => MIN_RETRY,
        };
        Self { at: now + delay, delay }
    }
}

#[cfg(test)]
mod tests {
    use SaveCause::{Checkpoint, Idle};

    use super::*;

    const INTERVALS: Intervals =
        Intervals { idle_timeout: Duration::from_mins(15), checkpoint: Duration::from_mins(5) };

    fn seen(idle_minutes: u32, revision: &str) -> Observation {
        let daemon = StatusResponse {
            idle_seconds: f64::from(idle_minutes * 60),
            revision: revision.into(),
            ..StatusResponse::default()
        };
        Observation { daemon, awaits_approval: false, last_save_failed: false }
    }

    #[test]
    fn changed_files_are_checkpointed_and_an_idle_session_is_suspended() {
        let mut frozen = seen(0, "r1");
        frozen.daemon.frozen = true;
        for (case, minute, observation, expected) in [
            ("changed, too early", 4, seen(0, "r1"), None),
            ("changed", 5, seen(0, "r1"), Some(Checkpoint)),
            ("untouched", 5, seen(0, ""), None),
            ("retried", 1, Observation { last_save_failed: true, ..seen(0, "r1") }, Some(Checkpoint)),
            ("nearly idle", 20, seen(14, ""), None),
            ("idle", 20, seen(15, "r1"), Some(Idle)),
            ("awaiting approval", 20, Observation { awaits_approval: true, ..seen(20, "") }, None),
            ("idle in the pool before it was claimed", 5, seen(60, ""), None),
            ("left frozen", 0, frozen, Some(Idle)),
        ] {
            let start = Instant::now();
            let mut schedule = Schedule::new("p", Duration::ZERO, start);
            let now = start + Duration::from_mins(minute);
            assert_eq!(schedule.advance(INTERVALS, &observation, now), expected, "{case}");
        }
    }

    #[test]
    fn a_revision_is_checkpointed_once_unless_that_is_forgotten() {
        let start = Instant::now();
        let at = |minute| start + Duration::from_mins(minute);
        let mut schedule = Schedule::new("p", Duration::from_mins(2), start);
        assert_eq!(schedule.next_check(INTERVALS), at(3));
        for (minute, observation, expected, next_check) in [
            (3, seen(0, "r1"), Some(Checkpoint), 8),
            (8, seen(0, "r1"), None, 13),
            (9, seen(0, "r2"), None, 13),
            (13, seen(4, "r2"), Some(Checkpoint), 18),
            // The idle timeout, counted from minute 9, now comes before the next checkpoint.
            (21, seen(12, "r2"), None, 24),
        ] {
            assert_eq!(schedule.advance(INTERVALS, &observation, at(minute)), expected, "minute {minute}");
            assert_eq!(schedule.next_check(INTERVALS), at(next_check), "minute {minute}");
        }
        schedule.forget_checkpoint();
        assert_eq!(schedule.advance(INTERVALS, &seen(0, "r2"), at(26)), Some(Checkpoint));
    }

    #[test]
    fn a_session_without_a_template_is_checkpointed_but_not_suspended() {
        let start = Instant::now();
        let mut schedule = Schedule::new("p", Duration::ZERO, start);
        let now = start + Duration::from_hours(10);
        assert_eq!(schedule.advance(Intervals::of(None), &seen(600, "r1"), now), Some(Checkpoint));
    }

    #[test]
    fn retries_slow_down_unless_the_save_is_urgent() {
        let now = Instant::now();
        for (last_seconds, is_urgent, expected) in
            [(None, false, 3), (Some(3), false, 6), (Some(192), false, 300), (Some(192), true, 3)]
        {
            let last = last_seconds.map(|seconds| Retry { at: now, delay: Duration::from_secs(seconds) });
            assert_eq!(Retry::after_failure(last, is_urgent, now).at, now + Duration::from_secs(expected));
        }
    }
}
