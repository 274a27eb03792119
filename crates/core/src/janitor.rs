//! Deletes from the store what no session refers to, and what is past its retention.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use object_store::{ObjectStoreExt, path::Path};
use thimble_model::resources::{Phase, SandboxSession};
use thimble_store::{
    Store,
    chunks::{self, DELETED_MANIFEST, MANIFEST},
    trail::{Spool, Trail},
};

use crate::archives::{self, Archives, Stored, history::Pruning};

const SWEEP_INTERVAL: Duration = Duration::from_hours(1);
/// An archive that is not whole may still be being written, and a session that seems gone may not have been seen yet.
const GRACE: Duration = Duration::from_hours(2);
/// How long archives that are older than their SandboxTenant wait for their sessions to be restored from a backup.
const BACKUP_GRACE: Duration = Duration::from_hours(7 * 24);

/// Frees a tenant's storage as soon as a session ends, or a fork has files of its own.
pub fn note_change(archives: &Arc<Archives>, old: &SandboxSession, new: Option<&SandboxSession>) {
    if old.state().phase == Phase::Expired {
        return;
    }
    let kept = new.filter(|new| new.state().phase != Phase::Expired);
    if kept.is_none() {
        let archives = archives.clone();
        let tenant = old.spec.tenant.clone();
        let folder = archives::of_session(&tenant, old.id());
        tokio::spawn(async move {
            if archives.store.delete_all(&folder).await.is_ok_and(|deleted| deleted > 0) {
                archives.sweep_soon(&tenant);
            }
        });
    }
    if let Some(id) = old.needed_snapshot().filter(|_| kept.is_none_or(|new| new.needed_snapshot().is_none())) {
        let archives = archives.clone();
        let tenant = old.spec.tenant.clone();
        let snapshot = archives::snapshots(&tenant).join(id);
        tokio::spawn(async move {
            let is_deleted = archives.store.read(&snapshot.clone().join(DELETED_MANIFEST)).await?.is_some();
            if is_deleted { delete_snapshot(&archives, &tenant, &snapshot).await } else { Ok(()) }
        });
    }
}

/// The snapshot is gone for its tenant at once. Its files stay while a session would need them if its pod were lost.
pub async fn delete_snapshot(archives: &Archives, tenant: &str, snapshot: &Path) -> thimble_store::Result<()> {
    let store = &archives.store;
    let manifest = snapshot.clone().join(MANIFEST);
    if let Some(content) = store.read(&manifest).await? {
        store.client.put(&snapshot.clone().join(DELETED_MANIFEST), content.into()).await?;
        store.client.delete(&manifest).await?;
    }
    let sessions = archives.cluster.sessions.find(&SandboxSession::of_tenant(tenant));
    let needs_it = |session: &Arc<SandboxSession>| {
        session.needed_snapshot() == snapshot.filename() && archives.cluster.is_live(session)
    };
    if !sessions.iter().any(needs_it) {
        store.delete_all(snapshot).await?;
        archives.sweep_soon(tenant);
    }
    Ok(())
}

#[derive(Clone)]
pub struct Janitor {
    pub archives: Arc<Archives>,
    pub trail: Trail,
    pub spool: Arc<Spool>,
    pub started_at: Timestamp,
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
                if let Err(error) = self.tidy(&tenant, &unreadable).await {
                    tracing::warn!(%error, tenant, "cannot tidy the store");
                }
            }
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    }

    async fn tidy(&self, tenant: &str, unreadable: &[String]) -> chunks::Result<()> {
        let archives = &*self.archives;
        self.trail.enforce_retention(tenant).await?;
        self.trail.merge(tenant, &self.spool.writer, Timestamp::now()).await?;
        let now = Timestamp::now();
        // No other gateway uses a volume, so what an earlier one left unfinished there will never be finished.
        let abandoned_before = if archives.store.is_shared() { now - GRACE } else { self.started_at.max(now - GRACE) };
        let account = archives.cluster.tenant(tenant).ok().filter(|account| archives.cluster.watches(account));
        let account_created_at =
            account.as_ref().and_then(|account| Some(account.metadata.creation_timestamp.as_ref()?.0));
        let clock = Clock { now, abandoned_before, account_created_at };

        let sessions = archives.cluster.sessions.find(&SandboxSession::of_tenant(tenant));
        let live = sessions.iter().filter(|session| archives.cluster.is_live(session));
        let mut owners: std::collections::HashSet<_> = unreadable.iter().map(String::as_str).collect();
        owners.extend(live.flat_map(|session| [Some(session.id()), session.earlier_uid()]).flatten());
        for stored in archives.list(&archives::sessions(tenant)).await? {
            let session_folder = stored.folder.parent().unwrap_or_default();
            // A session whose namespace is no longer watched only seems to be gone.
            let may_have_owner = account.is_none() || owners.contains(session_folder.filename().unwrap_or_default());
            if clock.is_stale_checkpoint(&stored, may_have_owner) {
                archives.delete(&stored.folder).await?;
            }
        }
        for stored in archives.list(&archives::snapshots(tenant)).await? {
            if clock.is_stale_snapshot(&stored, self.snapshot_retention) {
                delete_snapshot(archives, tenant, &stored.folder).await?;
            }
        }
        archives.prune_tenant(tenant, Pruning::ByAge).await?;
        archives.chunks(tenant).sweep().await?;
        // A save may take the room of the one that it replaces, which is then still there.
        if archives.is_over_quota(tenant).await {
            archives.prune_tenant(tenant, Pruning::All).await?;
            archives.sweep_soon(tenant);
        }
        Ok(())
    }
}

struct Clock {
    now: Timestamp,
    abandoned_before: Timestamp,
    /// `None` if the tenant has no SandboxTenant.
    account_created_at: Option<Timestamp>,
}

impl Clock {
    fn is_stale_checkpoint(&self, stored: &Stored, may_have_owner: bool) -> bool {
        if !stored.is_whole {
            return stored.written_at < self.abandoned_before;
        }
        !may_have_owner && stored.written_at < self.now - GRACE && !self.may_await_restore(stored)
    }

    fn is_stale_snapshot(&self, stored: &Stored, retention: Option<Duration>) -> bool {
        if stored.is_whole {
            let age = self.now.duration_since(stored.written_at).try_into().unwrap_or(Duration::ZERO);
            retention.is_some_and(|retention| age > retention)
        } else if stored.is_deleted {
            stored.written_at < self.now - GRACE && self.account_created_at.is_some() && !self.may_await_restore(stored)
        } else {
            stored.written_at < self.abandoned_before
        }
    }

    /// It goes by the archive's id, since copying a store changes the times of its objects.
    fn may_await_restore(&self, stored: &Stored) -> bool {
        let Some(created_at) = self.account_created_at else { return false };
        archives::time_of_id(stored.id()).is_some_and(|saved_at| saved_at < created_at)
            && self.now < created_at + BACKUP_GRACE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hours_ago(hours: u64) -> Timestamp {
        "2027-06-01T00:00:00Z".parse::<Timestamp>().unwrap() - Duration::from_hours(hours)
    }

    fn clock(account_hours: u64) -> Clock {
        Clock { now: hours_ago(0), abandoned_before: hours_ago(2), account_created_at: Some(hours_ago(account_hours)) }
    }

    fn stored(hours: u64, is_whole: bool) -> Stored {
        let folder = archives::snapshots("t").join(archives::new_id(hours_ago(hours)));
        Stored { folder, written_at: hours_ago(hours), is_whole, ..Stored::default() }
    }

    #[test]
    fn a_checkpoint_goes_only_once_it_is_old_and_certainly_unwanted() {
        for (case, hours, is_whole, may_have_owner, account_hours, is_stale) in [
            ("its session ended", 3, true, false, 9000, true),
            ("its session has just ended", 1, true, false, 9000, false),
            ("its session lives", 3, true, true, 9000, false),
            ("abandoned", 3, false, true, 9000, true),
            ("being written", 1, false, true, 9000, false),
            ("from a backup", 500, true, false, 24, false),
            ("from a backup that was never claimed", 500, true, false, 8 * 24, true),
        ] {
            assert_eq!(
                clock(account_hours).is_stale_checkpoint(&stored(hours, is_whole), may_have_owner),
                is_stale,
                "{case}"
            );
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
            let verdict = clock(9999).is_stale_snapshot(&stored(hours, is_whole), retention.map(Duration::from_hours));
            assert_eq!(verdict, is_stale, "{is_whole} {hours}");
        }
    }
}
