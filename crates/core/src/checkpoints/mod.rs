//! Takes a checkpoint soon after each command or file call, off its path.
//!
//! The gateway that served the call takes it. The operator's interval covers long commands, and a gateway that is killed
//! before its checkpoint.

mod timing;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use thimble_proto::{Reason, Refusal};
use thimble_runtime::metrics;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout, timeout_at},
};

use self::timing::{RECORD_INTERVAL, Timing};
use crate::{
    archives::{Archives, News, Occasion, Sandbox, SaveOutcome, history::Pruning},
    pipeline::Links,
};

/// How long a close, a report or the gateway's end waits for checkpoints that are due.
const MAX_PENDING_WAIT: Duration = Duration::from_secs(5);

pub struct Checkpoints {
    archives: Arc<Archives>,
    links: Arc<Links>,
    /// By UID, the sessions that have a task.
    sessions: Mutex<HashMap<String, Wanted>>,
}

/// What a session's task is asked to do.
struct Wanted {
    timing: Timing,
    /// Those who want a checkpoint now.
    waiters: Vec<oneshot::Sender<Taken>>,
    is_saving: bool,
    wake: Arc<Notify>,
}

#[derive(Clone)]
pub enum Taken {
    /// The store has the files as they are, and the session's status says so.
    Done,
    NoPod,
    /// The daemon is older than format 2.
    Unsupported,
    Failed(Refusal),
}

enum Next {
    Save { work: Option<(Instant, bool)>, waiters: Vec<oneshot::Sender<Taken>> },
    WaitUntil(Instant),
    End,
}

impl Checkpoints {
    pub fn new(archives: Arc<Archives>, links: Arc<Links>) -> Self {
        Self { archives, links, sessions: Mutex::default() }
    }

    /// A call that may have changed the session's files has ended.
    pub fn note_work(self: &Arc<Self>, session_uid: &str) {
        self.ask(session_uid, |wanted| wanted.timing.note_work(Instant::now()));
    }

    pub async fn take_now(self: &Arc<Self>, session_uid: &str) -> Taken {
        let (waiter, taken) = oneshot::channel();
        self.ask(session_uid, |wanted| {
            wanted.waiters.retain(|waiter| !waiter.is_closed());
            wanted.waiters.push(waiter);
            true
        });
        taken.await.unwrap_or(Taken::NoPod)
    }

    /// Brings forward the checkpoint that is due, if any is. Returns whether one was.
    pub async fn await_pending(self: &Arc<Self>, session_uid: &str) -> bool {
        let is_due = |wanted: &Wanted| wanted.is_saving || wanted.timing.due_at().is_some();
        let is_pending = self.sessions.lock().get(session_uid).is_some_and(is_due);
        if is_pending {
            let _ = timeout(MAX_PENDING_WAIT, self.take_now(session_uid)).await;
        }
        is_pending
    }

    pub async fn await_all_pending(self: &Arc<Self>) {
        let uids: Vec<_> = self.sessions.lock().keys().cloned().collect();
        let _ = timeout(MAX_PENDING_WAIT, futures::future::join_all(uids.iter().map(|uid| self.take_now(uid)))).await;
    }

    /// `change` returns whether the session's task must look again.
    fn ask(self: &Arc<Self>, session_uid: &str, change: impl FnOnce(&mut Wanted) -> bool) {
        let mut sessions = self.sessions.lock();
        if !sessions.contains_key(session_uid) {
            // A call can end as the runtime does.
            let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
            let wake = Arc::new(Notify::new());
            runtime.spawn(self.clone().serve(session_uid.to_owned(), wake.clone()));
            let wanted = Wanted { timing: Timing::new(Instant::now()), waiters: Vec::new(), is_saving: false, wake };
            sessions.insert(session_uid.to_owned(), wanted);
        }
        let Some(wanted) = sessions.get_mut(session_uid) else { return };
        if change(wanted) {
            wanted.wake.notify_one();
        }
    }

    /// One session's task. It ends once it has nothing to do, and nothing to remember.
    async fn serve(self: Arc<Self>, uid: String, wake: Arc<Notify>) {
        let mut unrecorded = None;
        let mut may_record_at = Instant::now();
        loop {
            let mut answers = None;
            match self.next(&uid, unrecorded.is_some(), may_record_at) {
                Next::End => return,
                Next::WaitUntil(deadline) => drop(timeout_at(deadline, wake.notified()).await),
                Next::Save { work, waiters } => {
                    let (taken, news) = Box::pin(self.save(&uid, work, !waiters.is_empty())).await;
                    unrecorded = news.or(unrecorded);
                    answers = Some((taken, waiters)).filter(|(_, waiters)| !waiters.is_empty());
                }
            }
            if let Some(news) = unrecorded.take_if(|_| answers.is_some() || Instant::now() >= may_record_at) {
                let written = news.record(&self.archives.cluster, &uid).await;
                if written != Some(false) {
                    may_record_at = Instant::now() + RECORD_INTERVAL;
                }
                unrecorded = written.is_none().then_some(news);
            }
            let Some((taken, waiters)) = answers else { continue };
            let not_recorded =
                || Taken::Failed(Reason::ClusterUnavailable.because("The session's status cannot be written."));
            let taken = if unrecorded.is_some() && matches!(taken, Taken::Done) { not_recorded() } else { taken };
            for waiter in waiters {
                let _ = waiter.send(taken.clone());
            }
        }
    }

    fn next(&self, uid: &str, has_news: bool, may_record_at: Instant) -> Next {
        let now = Instant::now();
        let mut sessions = self.sessions.lock();
        let Some(wanted) = sessions.get_mut(uid) else { return Next::End };
        let due_at = wanted.timing.due_at();
        wanted.is_saving = !wanted.waiters.is_empty() || due_at.is_some_and(|due_at| due_at <= now);
        if wanted.is_saving {
            return Next::Save { work: wanted.timing.begin(now), waiters: std::mem::take(&mut wanted.waiters) };
        }
        if let Some(deadline) = due_at.into_iter().chain(has_news.then_some(may_record_at)).min() {
            return Next::WaitUntil(deadline);
        }
        let matters_until = wanted.timing.matters_until().max(may_record_at);
        if matters_until > now {
            return Next::WaitUntil(matters_until);
        }
        sessions.remove(uid);
        Next::End
    }

    async fn save(&self, uid: &str, work: Option<(Instant, bool)>, is_awaited: bool) -> (Taken, Option<News>) {
        let cluster = &self.archives.cluster;
        let session = cluster.session(uid).filter(|session| cluster.is_live(session));
        let Some((pod, session)) = session.and_then(|session| Some((cluster.working_pod(&session)?, session))) else {
            return (Taken::NoPod, None);
        };
        let began = Instant::now();
        let began_at = jiff::Timestamp::now();
        let occasion = match work {
            Some((_, is_overdue)) => Occasion::AfterWork { is_overdue: is_overdue || is_awaited },
            None => Occasion::Routine,
        };
        let outcome = match self.links.for_archives(&pod).await {
            Ok(daemon) => self.archives.save(&Sandbox::new(session.clone(), &pod, daemon), occasion).await,
            Err(refusal) => Err(refusal),
        };
        let mut is_retried = false;
        if let Some(Wanted { timing, .. }) = self.sessions.lock().get_mut(uid) {
            let now = Instant::now();
            let may_pass = |refusal: &Refusal| matches!(refusal.reason, Reason::Interrupted | Reason::SessionNotReady);
            is_retried = outcome.as_ref().is_err_and(may_pass) && timing.retry(now);
            match (&outcome, work) {
                _ if is_retried => {}
                (Ok(SaveOutcome::Busy), Some((first, _))) => timing.postpone(first, now),
                _ => timing.finish(began.elapsed(), outcome.is_err(), now),
            }
        }
        match outcome {
            Ok(SaveOutcome::Current(archive)) => {
                metrics::CHECKPOINT_DURATION.observe(began.elapsed().as_secs_f64());
                if archive.as_ref().is_some_and(|archive| archive.manifest.created_at >= began_at) {
                    // The janitor tries again.
                    let _ = self.archives.prune(&session, Pruning::ByAge).await;
                }
                (Taken::Done, Some(News::saved(&pod.uid, archive.as_ref())))
            }
            // No one waits for one that gives way.
            Ok(SaveOutcome::Busy) => (Taken::NoPod, None),
            Ok(SaveOutcome::Unsupported) => (Taken::Unsupported, None),
            Err(refusal) => {
                tracing::debug!(pod = pod.name, error = refusal.message, "a checkpoint failed");
                (Taken::Failed(refusal), (!is_retried).then(|| News::failed(&pod.uid)))
            }
        }
    }
}
