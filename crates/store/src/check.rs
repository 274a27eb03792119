//! Tries each kind of request that the gateway makes of the store, so that a wrong setting shows before data needs it.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use jiff::Timestamp;
use object_store::{ObjectStoreExt, RetryError, path::Path};
use thimble_audit::NO_TENANT;
use thimble_model::{names::random_id, text::with_causes};

use crate::{
    bucket,
    store::{Settings, Store},
};

const CONTENT: &str = "Thimble checks that it can use its store.\n";
/// What a check left this long ago, it left because it was cut short.
const ABANDONED_AFTER: Duration = Duration::from_hours(1);

#[derive(Debug)]
pub struct CheckFailure {
    /// What failed, and what to do about it.
    pub message: String,
    /// The store answered, and will answer the same until a setting changes. Otherwise it may only be away or full.
    pub is_misconfigured: bool,
}

pub async fn check(settings: &Settings, time_limit: Duration) -> Result<(), CheckFailure> {
    let store = Store::open_with(settings, bucket::BRIEF)
        .map_err(|error| CheckFailure { message: with_causes(&*error), is_misconfigured: true })?;
    let outcome = tokio::time::timeout(time_limit, try_requests(&store)).await;
    let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("The store did not answer within {time_limit:?}")));
    outcome.map_err(|error| diagnose(&error))
}

async fn try_requests(store: &Store) -> anyhow::Result<()> {
    let checks = Store::path(NO_TENANT, &["checks"]);
    let folder = checks.clone().join(random_id());
    let path = folder.clone().join("whole");
    store.client.put(&path, CONTENT.into()).await.context("The store cannot be written")?;
    let outcome = try_with_object(store, &folder, &path).await;
    let deleted = store.delete_all(&folder).await;
    outcome?;
    deleted.context("Objects cannot be deleted from the store")?;
    let after_deletion = store.read(&path).await.context("The store does not tell that an object is missing")?;
    ensure!(after_deletion.is_none(), "The store still gives an object that was deleted");
    remove_abandoned(store, &checks).await.context("Objects cannot be deleted from the store")?;
    ensure!(store.has_room(), "The store's volume is nearly full, so no files are saved. Enlarge it");
    Ok(())
}

async fn try_with_object(store: &Store, folder: &Path, path: &Path) -> anyhow::Result<()> {
    let listed = store.objects(folder).await.context("The store cannot be listed")?;
    ensure!(listed.iter().any(|object| object.location == *path), "The store's listing lacks what was just written");
    let content = store.read(path).await.context("The store cannot be read")?;
    ensure!(content.is_some_and(|content| content == CONTENT), "The store does not give back what was written");
    let upload = async {
        let mut upload = store.start_upload(&folder.clone().join("in-parts")).await?;
        upload.put_part(CONTENT.into()).await?;
        upload.complete().await
    };
    upload.await.context("The store does not take an upload in parts")?;
    Ok(())
}

async fn remove_abandoned(store: &Store, checks: &Path) -> crate::Result<()> {
    let abandoned_before = (Timestamp::now() - ABANDONED_AFTER).as_second();
    for object in store.objects(checks).await? {
        if object.last_modified.timestamp() < abandoned_before
            && let Some(folder) = object.location.parent().filter(|folder| folder != checks)
        {
            store.delete_all(&folder).await?;
        }
    }
    Ok(())
}

fn diagnose(error: &anyhow::Error) -> CheckFailure {
    let cause = with_causes(&**error);
    let status = error.chain().find_map(|cause| cause.downcast_ref::<RetryError>()?.status());
    let remedy = match status.map(|status| status.as_u16()) {
        // Some stores refuse with 403 when they are full, and only a gateway that runs can delete snapshots.
        Some(_) if cause.contains("QuotaExceeded") => None,
        Some(400) if cause.contains("Object Lock") => Some("Set storage.s3.checksums."),
        Some(401 | 403) => Some("Check the credentials, and that they may list, get, put and delete under the prefix."),
        Some(400 | 404 | 405 | 501) => Some("Check the bucket, region, endpoint and checksums of storage.s3."),
        None if bucket::is_untrusted_certificate(&**error) => {
            Some("Put the store's CA in storage.s3.ca, and check that its certificate names the endpoint.")
        }
        None if cause.contains("incorrectly configured region") => Some("Check storage.s3.region."),
        Some(_) | None => None,
    };
    let message = format!("{}. {}", cause.trim_end_matches(['.', ' ', '\n']), remedy.unwrap_or_default());
    CheckFailure { message: message.trim_end().to_owned(), is_misconfigured: remedy.is_some() }
}

#[cfg(test)]
mod tests {
    use object_store::RetryConfig;

    use super::*;
    use crate::bucket::testing::{error, scripted};

    #[tokio::test]
    async fn a_refusal_is_a_wrong_setting_and_an_outage_is_not() {
        for (reply, is_misconfigured, ending) in [
            (error(403, "AccessDenied"), true, "under the prefix."),
            (error(404, "NoSuchBucket"), true, "of storage.s3."),
            (error(400, "a checksum is required with Object Lock parameters"), true, "Set storage.s3.checksums."),
            (error(301, "PermanentRedirect"), true, "Check storage.s3.region."),
            (error(403, "QuotaExceeded"), false, "</Error>."),
            (error(400, "RequestTimeout"), false, "</Error>."),
            (error(429, "SlowDown"), false, "</Error>."),
            (error(503, "ServiceUnavailable"), false, "</Error>."),
        ] {
            let store = scripted(RetryConfig { max_retries: 0, ..bucket::BRIEF }, vec![reply]);
            let failure = diagnose(&try_requests(&store).await.unwrap_err());
            assert!(failure.message.starts_with("The store cannot be written: "), "{failure:?}");
            assert!(failure.message.ends_with(ending), "{failure:?}");
            assert_eq!(failure.is_misconfigured, is_misconfigured, "{failure:?}");
        }
    }

    #[tokio::test]
    async fn a_check_leaves_nothing_behind_and_removes_what_an_old_one_left() {
        let directory = tempfile::tempdir().unwrap();
        let settings = Settings { data_dir: directory.path().into(), ..Settings::default() };
        let store = Store::open(&settings).unwrap();
        let running = Store::path(NO_TENANT, &["checks", "running", "whole"]);
        let abandoned = Store::path(NO_TENANT, &["checks", "abandoned", "whole"]);
        for path in [&running, &abandoned] {
            store.client.put(path, CONTENT.into()).await.unwrap();
        }
        let file = std::fs::File::open(directory.path().join("store").join(abandoned.as_ref())).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        let outcome = check(&settings, Duration::from_mins(1)).await;
        assert_eq!(outcome.is_ok(), store.has_room(), "{outcome:?}");
        let left = store.objects(&Store::tenants()).await.unwrap();
        assert_eq!(left.into_iter().map(|object| object.location).collect::<Vec<_>>(), [running]);
    }
}
