//! Deletes from the store what no session refers to, and what is past its retention.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use object_store::path::Path;
use thimble_policy::Span;

use super::{Gateway, archives};
use crate::{
    resources::{Phase, SandboxSession},
    store::{self, Store},
};

const EVERY: Duration = Duration::from_hours(1);
/// An archive that nothing refers to may still be on its way into a status.
const GRACE: Duration = Duration::from_hours(2);

fn archive_of(session: &SandboxSession) -> Option<&str> {
    session.state().saved.as_ref().map(|saved| saved.archive.as_str()).filter(|archive| !archive.is_empty())
}

/// Frees a tenant's storage as soon as an archive is replaced, or its session ends.
pub fn note_change(gateway: &Arc<Gateway>, old: &SandboxSession, new: Option<&SandboxSession>) {
    let kept = new.filter(|new| new.state().phase != Phase::Expired);
    // A status that merely lost the field must not cost the files.
    let is_replaced = |archive: &&str| kept.is_none_or(|new| archive_of(new).is_some_and(|newer| newer != *archive));
    if let Some(archive) = archive_of(old).filter(is_replaced) {
        let (gateway, path) = (gateway.clone(), archives::of_session(&old.spec.tenant, old.id()).join(archive));
        tokio::spawn(async move { gateway.store.delete_all(&path).await });
    }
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
            gateway.store.delete_all(&path).await?;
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
