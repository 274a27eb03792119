//! Each transfer holds some tens of MiB, so only so many run at once, and no tenant may have them all.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub struct Slots {
    all: Arc<Semaphore>,
    of_tenant: usize,
    by_tenant: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl Slots {
    pub fn new(in_all: usize, of_tenant: usize) -> Self {
        Self { all: Arc::new(Semaphore::new(in_all)), of_tenant, by_tenant: Mutex::default() }
    }

    pub async fn wait(&self, tenant: &str) -> impl Send + Sync + use<> {
        let own = {
            let mut by_tenant = self.by_tenant.lock();
            by_tenant.retain(|_, places| Arc::strong_count(places) > 1);
            by_tenant.entry(tenant.to_owned()).or_insert_with(|| Arc::new(Semaphore::new(self.of_tenant))).clone()
        };
        (own.acquire_owned().await, self.all.clone().acquire_owned().await)
    }
}
