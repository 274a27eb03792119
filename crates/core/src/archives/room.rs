//! Holds a save to its tenant's storage quota and to the volume's size, and drops history to make room for it.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use object_store::{ObjectMeta, path::Path};
use parking_lot::Mutex;
use thimble_model::resources::{Quantity, SandboxTenant};
use thimble_proto::{Reason, Refusal, Result};
use thimble_store::{
    Store,
    chunks::{ARCHIVE_FOLDERS, PACKS, archive_of_pack},
    unavailable,
};

use super::{Archives, Sandbox, history::Pruning, sessions};

/// Listing a tenant's archives for every save would make a round of checkpoints quadratic. So a listing serves for a
/// while, as long as it leaves far more room than other gateways can fill in that time.
const RECENT: Duration = Duration::from_secs(10);
const AMPLE_ROOM: i128 = 32 << 30;
/// After dropping all history has not made room on the volume, no save tries that again for so long.
const FULL_VOLUME_PAUSE: Duration = Duration::from_secs(30);

/// The ways to make room, in the order in which they are tried. Each ends with a sweep.
const REMEDIES: [Option<Pruning>; 4] =
    [None, Some(Pruning::OlderHalf), Some(Pruning::All), Some(Pruning::AllThatIsACopy)];

struct Measured {
    free: i128,
    listed_at: Instant,
    /// Of the SandboxTenant, so that a change of its quota is noticed.
    generation: Option<i64>,
}

#[derive(Default)]
pub struct Rooms {
    /// By tenant, while it is recent.
    measured: Mutex<HashMap<String, Measured>>,
    volume_found_full_at: Mutex<Option<Instant>>,
}

/// The room of one save.
pub struct Room<'a> {
    archives: &'a Archives,
    sandbox: &'a Sandbox,
    /// What lies here, and the packs of the archive that it names, are left out of listings.
    own: Path,
    taken: u64,
    /// Negative if the tenant is over its quota. `None` until it is needed.
    free: Option<i128>,
    /// What the save will free by replacing the session's last one. It counts only once nothing else helps.
    pub replaced_bytes: u64,
    /// The save is only a copy of files that are on a volume claim, so no other session loses history to it.
    pub is_optional: bool,
    remedies_tried: usize,
}

impl<'a> Room<'a> {
    pub fn new(archives: &'a Archives, sandbox: &'a Sandbox, own: &Path) -> Self {
        Self {
            archives,
            sandbox,
            own: own.clone(),
            taken: 0,
            free: None,
            replaced_bytes: 0,
            is_optional: false,
            remedies_tried: 0,
        }
    }

    /// Before so many more bytes are written.
    pub async fn take(&mut self, bytes: u64) -> Result<()> {
        self.taken += bytes;
        self.make_room_on_volume().await?;
        if self.free.is_none() {
            self.free = Some(self.archives.free_bytes(self.sandbox.tenant(), &self.own, 0).await?);
        }
        self.make_room_in_quota().await
    }

    /// Once the last so many bytes have been written. Saves that race each see the others' bytes by then.
    pub async fn confirm(&mut self, bytes: u64) -> Result<()> {
        self.taken += bytes;
        self.free = Some(self.archives.free_bytes(self.sandbox.tenant(), &self.own, self.taken).await?);
        self.make_room_in_quota().await
    }

    async fn make_room_in_quota(&mut self) -> Result<()> {
        let tenant = self.sandbox.tenant();
        while self.shortage() > 0
            && let Some(&remedy) = REMEDIES.get(self.remedies_tried)
        {
            self.remedies_tried += 1;
            let account = self.archives.cluster.tenant(tenant)?;
            // Another id's history helps only against the quota that they share.
            let is_own_quota_short =
                self.archives.free_in_own_quota(tenant, &account, &self.own).await? < self.taken.into();
            let tenants =
                if is_own_quota_short { vec![tenant.to_owned()] } else { self.archives.ids_of(&account).await? };
            self.apply(remedy, &tenants).await?;
            self.free = Some(self.archives.measure_free(tenant, &account, &self.own).await?);
        }
        if self.shortage() > self.replaced_bytes.into() { Err(over_quota()) } else { Ok(()) }
    }

    fn shortage(&self) -> i128 {
        let free = self.free.unwrap_or_default();
        // What an unfinished save holds cannot be dropped, so one that is optional leaves room for those that are not.
        let allowed = if self.is_optional && free > 0 { free / 2 } else { free };
        i128::from(self.taken) - allowed
    }

    pub async fn make_room_on_volume(&self) -> Result<()> {
        let Archives { store, rooms, .. } = self.archives;
        if store.has_room() {
            return Ok(());
        }
        let is_hopeless = rooms.volume_found_full_at.lock().is_some_and(|at| at.elapsed() < FULL_VOLUME_PAUSE);
        if !is_hopeless && !self.is_optional {
            let tenants = store.folders(&Store::tenants()).await.map_err(unavailable)?;
            for remedy in REMEDIES {
                self.apply(remedy, &tenants).await?;
                if store.has_room() {
                    return Ok(());
                }
            }
            *rooms.volume_found_full_at.lock() = Some(Instant::now());
        }
        Err(Reason::StorageUnavailable.because("The store's volume is nearly full. Delete snapshots, or enlarge it."))
    }

    async fn apply(&self, remedy: Option<Pruning>, tenants: &[String]) -> Result<()> {
        if self.is_optional && remedy.is_some() {
            self.archives.prune(&self.sandbox.session, Pruning::All).await?;
        }
        for tenant in tenants {
            if let Some(pruning) = remedy.filter(|_| !self.is_optional) {
                self.archives.prune_tenant(tenant, pruning).await.map_err(unavailable)?;
            }
            // One tenant's damaged tree must not keep the others' chunks.
            if let Err(error) = self.archives.chunks(tenant).sweep().await {
                tracing::warn!(%error, tenant, "cannot sweep the store");
            }
        }
        Ok(())
    }
}

pub(super) fn over_quota() -> Refusal {
    Reason::QuotaExceeded
        .because("The tenant's storage quota has no room for these files. Delete snapshots or close sessions.")
}

impl Archives {
    pub async fn prune_tenant(&self, tenant: &str, pruning: Pruning) -> thimble_store::Result<()> {
        let mut archives = self.list(&sessions(tenant)).await?;
        archives.retain(|stored| stored.is_whole);
        for history in archives.chunk_by(|one, next| one.folder.parent() == next.folder.parent()) {
            let session_folder = history[0].folder.parent().unwrap_or_default();
            self.prune_listed(session_folder.filename().unwrap_or_default(), history, pruning).await?;
        }
        Ok(())
    }

    pub async fn is_over_quota(&self, tenant: &str) -> bool {
        let nothing = sessions(tenant).join("none");
        self.free_bytes(tenant, &nothing, 0).await.is_ok_and(|free| free < 0)
    }

    /// How many more bytes the tenant may store, apart from those of `own`. `taken` are about to be.
    async fn free_bytes(&self, tenant: &str, own: &Path, taken: u64) -> Result<i128> {
        let account = self.cluster.tenant(tenant)?;
        let taken = i128::from(taken);
        let measured = &self.rooms.measured;
        let generation = account.metadata.generation;
        let is_recent = |room: &Measured| room.listed_at.elapsed() < RECENT;
        let is_reusable =
            |room: &&mut Measured| is_recent(room) && room.generation == generation && room.free > AMPLE_ROOM + taken;
        if let Some(room) = measured.lock().get_mut(tenant).filter(is_reusable) {
            room.free -= taken;
            return Ok(room.free + taken);
        }
        let listed_at = Instant::now();
        let free = self.measure_free(tenant, &account, own).await?;
        let mut measured = measured.lock();
        measured.retain(|_, room| is_recent(room));
        measured.insert(tenant.to_owned(), Measured { free: free - taken, listed_at, generation });
        Ok(free)
    }

    async fn measure_free(&self, tenant: &str, account: &SandboxTenant, own: &Path) -> Result<i128> {
        let free = self.free_in_own_quota(tenant, account, own).await?;
        let Some(total) = account.spec.total_quota.storage else { return Ok(free) };
        let mut free_in_total = i128::from(total.whole());
        for id in self.ids_of(account).await? {
            free_in_total -= self.used_bytes(&id, own).await?;
        }
        Ok(free.min(free_in_total))
    }

    async fn free_in_own_quota(&self, tenant: &str, account: &SandboxTenant, own: &Path) -> Result<i128> {
        let quota = account.quota().storage.map_or(u64::MAX, Quantity::whole);
        Ok(i128::from(quota) - self.used_bytes(tenant, own).await?)
    }

    /// The tenant ids that a SandboxTenant serves, of those that have anything stored.
    async fn ids_of(&self, account: &SandboxTenant) -> Result<Vec<String>> {
        let mut ids = self.store.folders(&Store::tenants()).await.map_err(unavailable)?;
        ids.retain(|id| self.cluster.tenant(id).is_ok_and(|other| other.metadata.name == account.metadata.name));
        Ok(ids)
    }

    async fn used_bytes(&self, tenant: &str, own: &Path) -> Result<i128> {
        let is_own = |object: &ObjectMeta| {
            object.location.prefix_matches(own) || archive_of_pack(&object.location) == own.filename()
        };
        let mut sum = 0;
        for folder in ARCHIVE_FOLDERS.into_iter().chain([PACKS]) {
            let objects = self.store.objects(&Store::path(tenant, &[folder])).await.map_err(unavailable)?;
            sum += objects.iter().filter(|object| !is_own(object)).map(|object| i128::from(object.size)).sum::<i128>();
        }
        Ok(sum)
    }
}
