//! Runs a reconciler for keys as they come due: side by side, but never twice at once for one key.
//!
//! Delays use kube-runtime's `scheduler`. Its `Controller` and `applier` do not fit:
//!
//! - They reconcile only objects that are in a reflector's `Store`, and answer any other key with `ObjectNotFound`.
//!   Here a deleted template still has warm pods to remove, an unreadable object still needs a condition, and a deleted
//!   isolating NetworkPolicy must be written again.
//! - The `Store` would be a second copy of every object. It could not replace `Cache`, because it learns of our own
//!   writes only from the watch, and quotas are exact only if the next admission sees the last claim.
//! - They send every request through the scheduler's timer, which ticks in milliseconds. A caller who opens a session
//!   waits for its reconcile, so a key that is due now skips the timer.
//! - They have no back-off for failed reconciles: the caller's `error_policy` would have to keep the same table.

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use parking_lot::Mutex;
use thimble_runtime::{cluster::Key, metrics};
use tokio::{sync::mpsc, task::JoinSet, time::Instant};
use tokio_stream::wrappers::UnboundedReceiverStream;

const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// Longer delays are cut to this, because the wall clock that they were worked out from may be set meanwhile, and
/// because the longest would overflow an `Instant`.
const MAX_DELAY: Duration = Duration::from_hours(1);

/// How soon to reconcile the key again if nothing changes before. After an error it is retried with back-off.
pub type Outcome = anyhow::Result<Option<Duration>>;

pub trait Reconciler: Send + Sync + 'static {
    /// Its name in logs and metrics.
    const KIND: &'static str;

    /// The key's object may be gone or unreadable.
    fn reconcile(&self, key: &Key) -> impl Future<Output = Outcome> + Send;
}

struct Request {
    key: Key,
    delay: Duration,
}

/// A handle to one reconciler's queue. Keys that are added before it runs are kept.
#[derive(Clone)]
pub struct Queue {
    sender: mpsc::UnboundedSender<Request>,
    /// Taken by `run`.
    receiver: Arc<Mutex<Option<mpsc::UnboundedReceiver<Request>>>>,
}

impl Default for Queue {
    fn default() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { sender, receiver: Arc::new(Mutex::new(Some(receiver))) }
    }
}

impl Queue {
    pub fn add(&self, key: Key) {
        self.add_after(key, Duration::ZERO);
    }

    pub fn add_after(&self, key: Key, delay: Duration) {
        let _ = self.sender.send(Request { key, delay });
    }

    /// Returns if a reconcile panics. That ends the term, and the next one starts from a fresh list.
    pub async fn run<R: Reconciler>(self, reconciler: Arc<R>) {
        let Some(mut requests) = self.receiver.lock().take() else { return };
        let (schedule, scheduled) = mpsc::unbounded_channel();
        let mut due = pin!(scheduler(UnboundedReceiverStream::new(scheduled)));
        let mut tasks = JoinSet::<(Key, Outcome)>::new();
        let mut keys = KeyStates::default();
        let successes = metrics::RECONCILES.with_label_values(&[R::KIND, "ok"]);
        let failures = metrics::RECONCILES.with_label_values(&[R::KIND, "error"]);
        loop {
            let Request { key, delay } = tokio::select! {
                Some(request) = requests.recv() => request,
                Some(key) = due.next() => Request { key, delay: Duration::ZERO },
                Some(finished) = tasks.join_next() => {
                    let Ok((key, outcome)) = finished else { return };
                    match &outcome {
                        Ok(_) => successes.inc(),
                        Err(error) => {
                            failures.inc();
                            let error = format!("{error:#}");
                            tracing::warn!(kind = R::KIND, namespace = key.0, name = key.1, error, "reconcile failed");
                        }
                    }
                    let Some(delay) = keys.finish(&key, &outcome) else { continue };
                    Request { key, delay }
                }
            };
            if !delay.is_zero() {
                let _ = schedule.send(ScheduleRequest { message: key, run_at: Instant::now() + delay.min(MAX_DELAY) });
            } else if keys.try_start(&key) {
                let reconciler = reconciler.clone();
                tasks.spawn(async move {
                    let outcome = reconciler.reconcile(&key).await;
                    (key, outcome)
                });
            }
        }
    }
}

#[derive(Default)]
struct KeyStates {
    running: HashSet<Key>,
    /// Keys that came due while they were running.
    dirty: HashSet<Key>,
    /// The last back-off of each key whose last reconcile failed.
    backoffs: HashMap<Key, Duration>,
}

impl KeyStates {
    /// False if the key is running. It then runs again as soon as it has finished.
    fn try_start(&mut self, key: &Key) -> bool {
        let is_started = self.running.insert(key.clone());
        if !is_started {
            self.dirty.insert(key.clone());
        }
        is_started
    }

    /// Returns how soon the key must run again, if at all.
    fn finish(&mut self, key: &Key, outcome: &Outcome) -> Option<Duration> {
        self.running.remove(key);
        let last_backoff = self.backoffs.remove(key);
        let delay = if let Ok(requeue_after) = outcome {
            *requeue_after
        } else {
            let backoff = last_backoff.map_or(MIN_BACKOFF, |last| (last * 2).min(MAX_BACKOFF));
            self.backoffs.insert(key.clone(), backoff);
            Some(backoff)
        };
        if self.dirty.remove(key) { Some(Duration::ZERO) } else { delay }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_comes_due_while_it_runs_is_run_once_more() {
        let mut keys = KeyStates::default();
        let key = Key::new("ns", "a");
        assert!(keys.try_start(&key));
        assert!(!keys.try_start(&key));
        assert!(!keys.try_start(&key));
        assert!(keys.try_start(&Key::new("ns", "b")));
        assert_eq!(keys.finish(&key, &Ok(Some(MAX_DELAY))), Some(Duration::ZERO));
        assert!(keys.try_start(&key));
        assert_eq!(keys.finish(&key, &Ok(None)), None);
    }

    #[test]
    fn the_back_off_doubles_up_to_a_limit_and_a_success_resets_it() {
        let mut keys = KeyStates::default();
        let key = Key::new("ns", "a");
        let failure = Err(anyhow::anyhow!("failed"));
        for millis in [50, 100, 200, 400, 800, 1600, 3200, 5000, 5000] {
            assert_eq!(keys.finish(&key, &failure), Some(Duration::from_millis(millis)));
        }
        assert_eq!(keys.finish(&key, &Ok(None)), None);
        assert_eq!(keys.finish(&key, &failure), Some(MIN_BACKOFF));
    }
}
