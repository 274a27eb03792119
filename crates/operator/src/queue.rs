//! Runs a reconciler for keys as they come due: side by side, but never twice at once for one key.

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

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(5);
/// Timers do not reach much further, and a wall clock may be set meanwhile.
const MAX_DELAY: Duration = Duration::from_hours(1);

/// When to look again, if nothing changes before.
pub type Outcome = anyhow::Result<Option<Duration>>;

#[derive(Clone)]
pub struct Queue {
    requests: mpsc::UnboundedSender<(Key, Duration)>,
    receiver: Arc<Mutex<Option<mpsc::UnboundedReceiver<(Key, Duration)>>>>,
}

impl Default for Queue {
    fn default() -> Self {
        let (requests, receiver) = mpsc::unbounded_channel();
        Self { requests, receiver: Arc::new(Mutex::new(Some(receiver))) }
    }
}

impl Queue {
    pub fn now(&self, key: Key) {
        self.after(key, Duration::ZERO);
    }

    pub fn after(&self, key: Key, delay: Duration) {
        let _ = self.requests.send((key, delay));
    }

    pub async fn run<C: Clone, F>(self, kind: &'static str, context: C, reconcile: fn(C, Key) -> F)
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let Some(mut requests) = self.receiver.lock().take() else { return };
        // Timers tick in milliseconds, which is too slow for a claim, so only delays go through the scheduler.
        let (delay, delayed) = mpsc::unbounded_channel();
        let mut delayed = pin!(scheduler(UnboundedReceiverStream::new(delayed)));
        let (mut tasks, mut running, mut again) = (JoinSet::new(), HashSet::new(), HashSet::new());
        let mut backoffs = HashMap::<Key, Duration>::new();
        let [succeeded, failed] =
            ["ok", "error"].map(|outcome| metrics::RECONCILES.with_label_values(&[kind, outcome]));
        loop {
            let (key, wait) = tokio::select! {
                Some(request) = requests.recv() => request,
                Some(key) = delayed.next() => (key, Duration::ZERO),
                Some(finished) = tasks.join_next() => {
                    // A panic ends the term, and the next one starts from a fresh list.
                    let Ok((key, outcome)): Result<(Key, Outcome), _> = finished else { return };
                    running.remove(&key);
                    let backoff = backoffs.remove(&key);
                    let next = outcome.inspect(|_| succeeded.inc()).unwrap_or_else(|error| {
                        failed.inc();
                        tracing::warn!(kind, namespace = key.0, name = key.1, error = format!("{error:#}"), "reconcile failed");
                        let backoff = backoff.map_or(FIRST_RETRY, |last| (last * 2).min(LAST_RETRY));
                        backoffs.insert(key.clone(), backoff);
                        Some(backoff)
                    });
                    let Some(wait) = again.remove(&key).then_some(Duration::ZERO).or(next) else { continue };
                    (key, wait)
                }
            };
            if !wait.is_zero() {
                let _ = delay.send(ScheduleRequest { message: key, run_at: Instant::now() + wait.min(MAX_DELAY) });
            } else if running.insert(key.clone()) {
                let work = reconcile(context.clone(), key.clone());
                tasks.spawn(async move { (key, work.await) });
            } else {
                again.insert(key);
            }
        }
    }
}
