//! When a session's next checkpoint is due. It does no I/O.

use std::time::Duration;

use tokio::time::Instant;

/// A checkpoint waits for so long a pause in the work, so that no command overlaps it and it can be undone to.
const QUIET: Duration = Duration::from_millis(500);
/// Without a pause it is taken after this long. With [`RECORD_INTERVAL`], the status names it within ten seconds.
const MAX_DELAY: Duration = Duration::from_secs(5);
/// Each write of a session's status goes to every part, so a busy session's are spaced.
pub const RECORD_INTERVAL: Duration = Duration::from_secs(3);
/// A sandbox spends at most a fifth of its time on checkpoints, unless they are overdue.
const REST_FACTOR: u32 = 4;

/// A checkpoint that broke off is tried again so often, and after so long, which outlasts a restart of the daemon.
const MAX_RETRIES: u32 = 2;
const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Timing {
    /// When the first and the last of the calls since the last checkpoint ended.
    work: Option<(Instant, Instant)>,
    rested_at: Instant,
    /// Not even one that is overdue is tried before then.
    retry_at: Instant,
    retries: u32,
}

impl Timing {
    pub fn new(now: Instant) -> Self {
        Self { work: None, rested_at: now, retry_at: now, retries: 0 }
    }

    /// Returns whether it is the first since the last checkpoint.
    pub fn note_work(&mut self, now: Instant) -> bool {
        let first = self.work.map(|(first, _)| first);
        self.work = Some((first.unwrap_or(now), now));
        first.is_none()
    }

    pub fn due_at(&self) -> Option<Instant> {
        let (first, last) = self.work?;
        Some((last + QUIET).max(self.rested_at).min(first + MAX_DELAY).max(self.retry_at))
    }

    /// Until then it is worth remembering.
    pub fn matters_until(&self) -> Instant {
        self.rested_at.max(self.retry_at)
    }

    /// Returns since when there has been work that is not saved, and whether its checkpoint is overdue.
    pub fn begin(&mut self, now: Instant) -> Option<(Instant, bool)> {
        self.work.take().map(|(first, _)| (first, now >= first + MAX_DELAY))
    }

    /// A command was under way, so the work since `first` is still to be saved.
    pub fn postpone(&mut self, first: Instant, now: Instant) {
        self.work = Some((first, now));
    }

    /// Returns false once it has been tried often enough.
    pub fn retry(&mut self, now: Instant) -> bool {
        if self.retries == MAX_RETRIES {
            return false;
        }
        self.retries += 1;
        self.retry_at = now + RETRY_PAUSE;
        self.note_work(now);
        true
    }

    pub fn finish(&mut self, took: Duration, has_failed: bool, now: Instant) {
        self.retries = 0;
        self.rested_at = now + (took * REST_FACTOR).min(MAX_DELAY);
        self.retry_at = if has_failed { now + (took * REST_FACTOR).max(QUIET) } else { now };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_waits_for_a_pause_in_the_work_but_not_for_long() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut timing = Timing::new(start);
        assert_eq!(timing.due_at(), None);
        for (work, due) in [(0, 500), (400, 900), (4800, 5000)] {
            timing.note_work(at(work));
            assert_eq!(timing.due_at(), Some(at(due)));
        }
        assert_eq!(timing.begin(at(4900)), Some((start, false)));
        timing.postpone(start, at(4900));
        assert_eq!(timing.due_at(), Some(at(5000)));
        assert_eq!(timing.begin(at(5000)), Some((start, true)));
        assert_eq!(timing.due_at(), None);
    }

    #[test]
    fn a_checkpoint_that_broke_off_is_tried_twice_more() {
        let now = Instant::now();
        let mut timing = Timing::new(now);
        assert_eq!([(); 3].map(|()| timing.retry(now)), [true, true, false]);
        assert_eq!(timing.due_at(), Some(now + RETRY_PAUSE));
    }

    #[test]
    fn a_slow_checkpoint_delays_the_next_and_only_a_failed_one_makes_it_late() {
        let now = Instant::now();
        for (took, has_failed, due) in [(10, false, 500), (300, false, 1200), (9000, false, 5000), (9000, true, 36_000)]
        {
            let mut timing = Timing::new(now);
            timing.finish(Duration::from_millis(took), has_failed, now);
            timing.note_work(now);
            assert_eq!(timing.due_at(), Some(now + Duration::from_millis(due)), "{took}");
        }
    }
}
