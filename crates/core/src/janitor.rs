//! Deletes from the store what no session refers to, and what is past its retention.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use object_store::{ObjectStoreExt, path::Path};
use thimble_model::resources::{Phase, SandboxSession};
use thimble_store::{
    Store,
    trail::{Spool, Trail},
};

use crate::archives::{self, Archives};

const SWEEP_INTERVAL: Duration = Duration::from_hours(1);
/// An archive that nothing refers to may still be on its way into a status.
const GRACE: Duration = Duration::from_hours(2);

fn archive_of(session: &SandboxSession) -> Option<&str> {
    session.state().saved.as_ref().map(|saved| saved.archive.as_str()).filter(|archive| !archive.is_empty())
}

/// Frees a tenant's storage as soon as an archive is replaced, a session ends, or a fork has files of its own.
pub fn note_change(archives: &Arc<Archives>, old: &SandboxSession, new: Option<&SandboxSession>) {
    if old.state().phase == Phase::Expired {
        return;
    }
    let kept = new.filter(|new| new.state().phase != Phase::Expired);
    let folder = archives::of_session(&old.spec.tenant, old.id());
    let unwanted = match kept {
        // All of it, since a save that was killed midway is not in the status.
        None => Some(folder),
        // A status that merely lost the field must not cost the files.
        Some(new) => {
            archive_of(old).zip(archive_of(new)).filter(|(old, new)| old != new).map(|(old, _)| folder.join(old))
        }
    };
    if let Some(path) = unwanted {
        let store = archives.store.clone();
        tokio::spawn(async move { store.delete_all(&path).await });
    }
    if let Some(id) = old.needed_snapshot().filter(|_| kept.is_none_or(|new| new.needed_snapshot().is_none())) {
        let archives = archives.clone();
        let tenant = old.spec.tenant.clone();
        let snapshot = archives::snapshots(&tenant).join(id);
        tokio::spawn(async move {
            let is_deleted = archives.store.read(&snapshot.clone().join(archives::DELETED_MANIFEST)).await?.is_some();
            if is_deleted { delete_snapshot(&archives, &tenant, &snapshot).await } else { Ok(()) }
        });
    }
}

/// The snapshot is gone for its tenant at once. Its files stay while a session would need them if its pod were lost.
pub async fn delete_snapshot(archives: &Archives, tenant: &str, snapshot: &Path) -> thimble_store::Result<()> {
    let store = &archives.store;
    let manifest = snapshot.clone().join(archives::MANIFEST);
    if let Some(content) = store.read(&manifest).await? {
        store.client.put(&snapshot.clone().join(archives::DELETED_MANIFEST), content.into()).await?;
        store.client.delete(&manifest).await?;
    }
    let sessions = archives.cluster.sessions.find(&SandboxSession::of_tenant(tenant));
    let needs_it = |session: &Arc<SandboxSession>| {
        session.needed_snapshot() == snapshot.filename() && archives.cluster.is_live(session)
    };
    if !sessions.iter().any(needs_it) {
        store.delete_all(snapshot).await?;
    }
    Ok(())
}

#[derive(Clone)]
pub struct Janitor {
    pub archives: Arc<Archives>,
    pub trail: Trail,
    pub spool: Arc<Spool>,
    /// `None` keeps snapshots until they are deleted.
    pub snapshot_retention: Option<Duration>,
}

impl Janitor {
    pub async fn run(self) {
        loop {
            let tenants = self.archives.store.folders(&Store::tenants()).await;
            let tenants = tenants.inspect_err(|error| tracing::warn!(%error, "cannot tidy the store"));
            let unreadable = self.archives.cluster.sessions.unreadable_uids();
            for tenant in tenants.unwrap_or_default() {
                if let Err(error) = self.sweep(&tenant, &unreadable).await {
                    tracing::warn!(%error, tenant, "cannot tidy the store");
                }
            }
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    }

    async fn sweep(&self, tenant: &str, unreadable: &[String]) -> thimble_store::Result<()> {
        let Archives { cluster, store, .. } = &*self.archives;
        self.trail.enforce_retention(tenant).await?;
        self.trail.merge(tenant, &self.spool.writer, Timestamp::now()).await?;
        let is_watched = cluster.tenant(tenant).is_ok_and(|account| cluster.watches(&account));
        for (path, found) in list_archives(store, &Store::path(tenant, &["sessions"])).await? {
            let uid = path.parent().and_then(|folder| Some(folder.filename()?.to_owned())).unwrap_or_default();
            let session = cluster.session(&uid).filter(|session| cluster.is_live(session));
            let owner = if !is_watched || unreadable.contains(&uid) {
                Owner::Unknown
            } else {
                session.as_deref().map_or(Owner::Ended, |session| Owner::Live { archive: archive_of(session) })
            };
            if is_stale_archive(path.filename(), found.age, owner) {
                store.delete_all(&path).await?;
            }
        }
        for (path, found) in list_archives(store, &archives::snapshots(tenant)).await? {
            if is_stale_snapshot(&found, self.snapshot_retention) {
                delete_snapshot(&self.archives, tenant, &path).await?;
            }
        }
        Ok(())
    }
}

/// The session that an archive was saved from.
#[derive(Clone, Copy, Debug)]
enum Owner<'a> {
    /// It cannot be read, or its namespace is no longer watched, so it only seems to be gone.
    Unknown,
    Ended,
    /// With the archive that its status names.
    Live {
        archive: Option<&'a str>,
    },
}

fn is_stale_archive(name: Option<&str>, age: Duration, owner: Owner) -> bool {
    let is_unwanted = match owner {
        // A status that has merely lost the field must not cost the files.
        Owner::Unknown | Owner::Live { archive: None } => false,
        Owner::Ended => true,
        Owner::Live { archive } => archive != name,
    };
    is_unwanted && age > GRACE
}

fn is_stale_snapshot(found: &StoredArchive, retention: Option<Duration>) -> bool {
    let kept_for = if found.is_whole { retention.unwrap_or(Duration::MAX) } else { GRACE };
    found.age > kept_for
}

struct StoredArchive {
    age: Duration,
    is_whole: bool,
}

async fn list_archives(store: &Store, prefix: &Path) -> thimble_store::Result<HashMap<Path, StoredArchive>> {
    let mut archives = HashMap::new();
    for object in store.objects(prefix).await? {
        let age = Duration::from_millis(
            (Timestamp::now().as_millisecond() - object.last_modified.timestamp_millis()).try_into().unwrap_or(0),
        );
        let found = archives
            .entry(object.location.parent().unwrap_or_default())
            .or_insert(StoredArchive { age, is_whole: false });
        found.age = found.age.min(age);
        found.is_whole |= object.location.filename() == Some(archives::MANIFEST);
    }
    Ok(archives)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_goes_only_once_it_is_old_and_certainly_unwanted() {
        for (owner, hours, is_stale) in [
            (Owner::Ended, 3, true),
            (Owner::Ended, 1, false),
            (Owner::Unknown, 3, false),
            (Owner::Live { archive: None }, 3, false),
            (Owner::Live { archive: Some("this") }, 3, false),
            (Owner::Live { archive: Some("newer") }, 3, true),
            (Owner::Live { archive: Some("older") }, 1, false),
        ] {
            assert_eq!(is_stale_archive(Some("this"), Duration::from_hours(hours), owner), is_stale, "{owner:?}");
        }
    }

    #[test]
    fn a_whole_snapshot_is_kept_for_its_retention_and_a_partial_one_while_it_may_be_written() {
        for (is_whole, hours, retention, is_stale) in [
            (true, 9000, None, false),
            (true, 23, Some(24), false),
            (true, 25, Some(24), true),
            (false, 1, None, false),
            (false, 3, Some(24), true),
        ] {
            let found = StoredArchive { age: Duration::from_hours(hours), is_whole };
            assert_eq!(is_stale_snapshot(&found, retention.map(Duration::from_hours)), is_stale, "{is_whole} {hours}");
        }
    }
}
