//! Runs the sweeps that deletions ask for. A sweep reads all of a tenant's trees, so requests are gathered.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use thimble_store::chunks::Chunks;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

const MIN_PAUSE: Duration = Duration::from_secs(1);
/// A tenant is swept for at most a tenth of the time.
const PAUSE_FACTOR: u32 = 9;
const MAX_AT_ONCE: usize = 4;

#[derive(Clone)]
pub struct Sweeps {
    /// The tenants that have a task, and whether another sweep has been asked for.
    is_requested: Arc<Mutex<HashMap<String, bool>>>,
    running: Arc<Semaphore>,
}

impl Default for Sweeps {
    fn default() -> Self {
        Self { is_requested: Arc::default(), running: Arc::new(Semaphore::new(MAX_AT_ONCE)) }
    }
}

impl Sweeps {
    pub fn request(&self, tenant: &str, chunks: Chunks) {
        let has_task = self.is_requested.lock().insert(tenant.to_owned(), true).is_some();
        if !has_task {
            tokio::spawn(self.clone().serve(tenant.to_owned(), chunks));
        }
    }

    async fn serve(self, tenant: String, chunks: Chunks) {
        while self.take_request(&tenant) {
            let permit = self.running.acquire().await;
            let began = Instant::now();
            if let Err(error) = chunks.sweep().await {
                tracing::warn!(%error, tenant, "cannot sweep the store");
            }
            drop(permit);
            sleep(MIN_PAUSE.max(began.elapsed() * PAUSE_FACTOR)).await;
        }
    }

    /// Without one, the tenant's task ends.
    fn take_request(&self, tenant: &str) -> bool {
        let mut is_requested = self.is_requested.lock();
        let was_requested = is_requested.get_mut(tenant).is_some_and(std::mem::take);
        if !was_requested {
            is_requested.remove(tenant);
        }
        was_requested
    }
}
