//! What bounds the saving and restoring of archives: how many run at once, and a tenant's storage quota.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use object_store::path::Path;
use parking_lot::Mutex;
use thimble_model::resources::{Quantity, SandboxTenant};
use thimble_proto::{Refusal, Result};
use thimble_store::{Store, unavailable};
use tokio::sync::Semaphore;

use crate::archives::{Archives, snapshots};

/// Listing a tenant's archives for every save would make a round of checkpoints quadratic. So a listing serves for a
/// while, as long as it leaves far more room than other gateways can fill in that time.
const RECENT: Duration = Duration::from_secs(10);
const AMPLE_ROOM: u64 = 32 << 30;
const MAX_TRANSFERS: usize = 16;
const MAX_TRANSFERS_OF_TENANT: usize = 6;

struct Room {
    bytes: u64,
    listed_at: Instant,
    /// Of the SandboxTenant, so that a change of its quota is noticed.
    generation: Option<i64>,
}

/// Each transfer holds some tens of MiB, so only so many run at once, and no tenant may have them all.
pub struct Transfers {
    all: Arc<Semaphore>,
    by_tenant: Mutex<HashMap<String, Arc<Semaphore>>>,
    /// By tenant, while it is recent.
    rooms: Mutex<HashMap<String, Room>>,
}

impl Default for Transfers {
    fn default() -> Self {
        Self { all: Arc::new(Semaphore::new(MAX_TRANSFERS)), by_tenant: Mutex::default(), rooms: Mutex::default() }
    }
}

impl Transfers {
    pub async fn wait_for_slot(&self, tenant: &str) -> impl Send + use<> {
        let own = {
            let mut by_tenant = self.by_tenant.lock();
            by_tenant.retain(|_, places| Arc::strong_count(places) > 1);
            by_tenant
                .entry(tenant.to_owned())
                .or_insert_with(|| Arc::new(Semaphore::new(MAX_TRANSFERS_OF_TENANT)))
                .clone()
        };
        (own.acquire_owned().await, self.all.clone().acquire_owned().await)
    }
}

impl Archives {
    /// How many more bytes the tenant may store, not counting what lies under `ignored`. `taken` are about to be.
    pub(super) async fn storage_room(&self, tenant: &str, ignored: &Path, taken: u64) -> Result<u64> {
        let account = self.cluster.tenant(tenant)?;
        let rooms = &self.transfers.rooms;
        let generation = account.metadata.generation;
        let is_recent = |room: &Room| room.listed_at.elapsed() < RECENT;
        let is_reusable =
            |room: &&mut Room| is_recent(room) && room.generation == generation && room.bytes > AMPLE_ROOM + taken;
        if let Some(room) = rooms.lock().get_mut(tenant).filter(is_reusable) {
            room.bytes -= taken;
            return Ok(room.bytes + taken);
        }
        let listed_at = Instant::now();
        let bytes = self.measure_room(tenant, &account, ignored).await?;
        let mut rooms = rooms.lock();
        rooms.retain(|_, room| is_recent(room));
        rooms.insert(tenant.to_owned(), Room { bytes: bytes.saturating_sub(taken), listed_at, generation });
        Ok(bytes)
    }

    async fn measure_room(&self, tenant: &str, account: &SandboxTenant, ignored: &Path) -> Result<u64> {
        let used_by = async |tenant: &str| {
            let mut sum = 0;
            for folder in [snapshots(tenant), Store::path(tenant, &["sessions"])] {
                let objects = self.store.objects(&folder).await.map_err(unavailable)?;
                let counted = objects.iter().filter(|object| !object.location.prefix_matches(ignored));
                sum += counted.map(|object| object.size).sum::<u64>();
            }
            Ok::<_, Refusal>(sum)
        };
        let mut room = account.quota().storage.map_or(u64::MAX, Quantity::whole).saturating_sub(used_by(tenant).await?);
        if let Some(total) = account.spec.total_quota.storage {
            let mut left = total.whole();
            for id in self.store.folders(&Store::tenants()).await.map_err(unavailable)? {
                if self.cluster.tenant(&id).is_ok_and(|other| other.metadata.name == account.metadata.name) {
                    left = left.saturating_sub(used_by(&id).await?);
                }
            }
            room = room.min(left);
        }
        Ok(room)
    }
}
