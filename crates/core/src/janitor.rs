//! Deletes from the store what no session refers to, and what is past its retention.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use object_store::{ObjectStoreExt, path::Path};
use thimble_model::resources::{Phase, SandboxSession};
use thimble_policy::Span;
use thimble_store::{self, Store};

use super::{Gateway, archives};

const EVERY: Duration = Duration::from_hours(1);
/// An archive that nothing refers to may still be on its way into a status.
const GRACE: Duration = Duration::from_hours(2);

fn archive_of(session: &SandboxSession) -> Option<&str> {
    session.state().saved.as_ref().map(|saved| saved.archive.as_str()).filter(|archive| !archive.is_empty())
}

/// Frees a tenant's storage as soon as an archive is replaced, a session ends, or a fork has files of its own.
pub fn note_change(gateway: &Arc<Gateway>, old: &SandboxSession, new: Option<&SandboxSession>) {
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
        let store = gateway.store.clone();
        tokio::spawn(async move { store.delete_all(&path).await });
    }
    if let Some(id) = old.needed_snapshot().filter(|_| kept.is_none_or(|new| new.needed_snapshot().is_none())) {
        let gateway = gateway.clone();
        let tenant = old.spec.tenant.clone();
        let snapshot = archives::snapshots(&tenant).join(id);
        tokio::spawn(async move {
            let is_deleted = gateway.store.read(&snapshot.clone().join(archives::DELETED_MANIFEST)).await?.is_some();
            if is_deleted { delete_snapshot(&gateway, &tenant, &snapshot).await } else { Ok(()) }
        });
    }
}

/// The snapshot is gone for its tenant at once. Its files stay while a session would need them if its pod were lost.
pub async fn delete_snapshot(gateway: &Gateway, tenant: &str, snapshot: &Path) -> store::Result<()> {
    let store = &gateway.store;
    let manifest = snapshot.clone().join(archives::MANIFEST);
    if let Some(content) = store.read(&manifest).await? {
        store.client.put(&snapshot.clone().join(archives::DELETED_MANIFEST), content.into()).await?;
        store.client.delete(&manifest).await?;
    }
    let sessions = gateway.cluster.sessions.find(&SandboxSession::of_tenant(tenant));
    let needs_it = |session: &Arc<SandboxSession>| {
        session.needed_snapshot() == snapshot.filename() && gateway.cluster.is_live(session)
    };
    if !sessions.iter().any(needs_it) {
        store.delete_all(snapshot).await?;
    }
    Ok(())
}

pub async fn run(gateway: Arc<Gateway>, snapshot_retention: Option<Span>) {
    loop {
        let tenants = gateway.store.folders(&Store::tenants()).await;
        let unreadable = gateway.cluster.sessions.unreadable_uids();
        for tenant in tenants.inspect_err(|error| tracing::warn!(%error, "cannot tidy the store")).unwrap_or_default() {
            if let Err(error) = sweep(&gateway, &tenant, &unreadable, snapshot_retention).await {
                tracing::warn!(%error, tenant, "cannot tidy the store");
            }
        }
        tokio::time::sleep(EVERY).await;
    }
}

async fn sweep(
    gateway: &Gateway,
    tenant: &str,
    unreadable: &[String],
    snapshot_retention: Option<Span>,
) -> store::Result<()> {
    gateway.trail.enforce_retention(tenant).await?;
    gateway.trail.merge(tenant, &gateway.spool.writer, Timestamp::now()).await?;
    // Sessions that cannot be read, and those of a namespace that is no longer watched, only seem to be gone.
    let cluster = &gateway.cluster;
    let is_watched = cluster.tenant(tenant).is_ok_and(|account| cluster.watches(&account));
    for (path, found) in survey(&gateway.store, &Store::path(tenant, &["sessions"])).await? {
        let uid = path.parent().and_then(|folder| Some(folder.filename()?.to_owned())).unwrap_or_default();
        let session = cluster.session(&uid).filter(|session| cluster.is_live(session));
        let is_unwanted =
            session.is_none_or(|session| archive_of(&session).is_some_and(|kept| Some(kept) != path.filename()));
        if is_watched && found.age > GRACE && is_unwanted && !unreadable.contains(&uid) {
            gateway.store.delete_all(&path).await?;
        }
    }
    for (path, found) in survey(&gateway.store, &archives::snapshots(tenant)).await? {
        if found.age > if found.is_whole { snapshot_retention.map_or(Duration::MAX, Span::get) } else { GRACE } {
            delete_snapshot(gateway, tenant, &path).await?;
        }
    }
    Ok(())
}

struct Found {
    age: Duration,
    is_whole: bool,
}

async fn survey(store: &Store, prefix: &Path) -> store::Result<HashMap<Path, Found>> {
    let mut archives = HashMap::new();
    for object in store.objects(prefix).await? {
        let age = Duration::from_millis(
            (Timestamp::now().as_millisecond() - object.last_modified.timestamp_millis()).try_into().unwrap_or(0),
        );
        let found =
            archives.entry(object.location.parent().unwrap_or_default()).or_insert(Found { age, is_whole: false });
        found.age = found.age.min(age);
        found.is_whole |= object.location.filename() == Some(archives::MANIFEST);
    }
    Ok(archives)
}
