//! Work that runs on spare threads, and whose results are taken in order.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use thimble_proto::{Reason, Result};

/// Offers work to another thread. It may also drop the work, which the thread that waits for it then does itself.
pub type Spawn = fn(Box<dyn FnOnce() + Send>);

/// Each holds a chunk or two in memory, and a thread that counts against the session's limit on processes.
const MAX_UNDER_WAY: usize = 3;

struct Job<T> {
    work: Option<Box<dyn FnOnce() -> Result<T> + Send>>,
    result: Option<Result<T>>,
}

impl<T> Job<T> {
    fn run(&mut self) {
        if let Some(work) = self.work.take() {
            self.result = Some(work());
        }
    }
}

pub(super) struct Jobs<T> {
    spawn: Spawn,
    /// Oldest first. A job's lock is held while it runs.
    queue: VecDeque<Arc<Mutex<Job<T>>>>,
}

impl<T: Send + 'static> Jobs<T> {
    pub fn new(spawn: Spawn) -> Self {
        Self { spawn, queue: VecDeque::new() }
    }

    pub fn start(&mut self, work: impl FnOnce() -> Result<T> + Send + 'static) {
        let job = Arc::new(Mutex::new(Job { work: Some(Box::new(work)), result: None }));
        self.queue.push_back(job.clone());
        (self.spawn)(Box::new(move || job.lock().run()));
    }

    /// Puts a result that needs no work in its place among the others.
    pub fn add_result(&mut self, result: T) {
        self.queue.push_back(Arc::new(Mutex::new(Job { work: None, result: Some(Ok(result)) })));
    }

    /// Waits for the oldest job.
    pub fn take(&mut self) -> Result<Option<T>> {
        let Some(job) = self.queue.pop_front() else { return Ok(None) };
        let mut job = job.lock();
        job.run();
        job.result.take().unwrap_or_else(|| Err(Reason::SandboxFault.because("A thread panicked."))).map(Some)
    }

    /// The same, but only if too many are under way.
    pub fn take_excess(&mut self) -> Result<Option<T>> {
        if self.queue.len() > MAX_UNDER_WAY { self.take() } else { Ok(None) }
    }
}

impl<T> Drop for Jobs<T> {
    /// No job may touch files once its scan or restore has failed.
    fn drop(&mut self) {
        for job in &self.queue {
            job.lock().work = None;
        }
    }
}
