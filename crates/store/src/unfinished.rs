//! Uploads that a killed gateway left unfinished. They hold a tenant's files, yet no listing shows them.
//!
//! A volume keeps one as a file named `NAME#NUMBER`. A bucket keeps its parts under an upload id, which is stored in a
//! marker object, `NAME.upload`, for as long as the upload lasts.

use std::{io, sync::Arc, time::SystemTime};

use futures::FutureExt;
use object_store::{
    Error, MultipartId, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt, PutPayload, PutResult, UploadPart,
    multipart::{MultipartStore, PartId},
    path::Path,
};
use parking_lot::Mutex;

use crate::store::{Backend, Result, Store};

const MARKER_SUFFIX: &str = ".upload";

impl Store {
    pub async fn start_upload(&self, path: &Path) -> Result<Box<dyn MultipartUpload>> {
        let Backend::Bucket(bucket) = &self.backend else { return self.client.put_multipart(path).await };
        let id = bucket.create_multipart(path).await?;
        let marker = Path::parse(format!("{path}{MARKER_SUFFIX}"))?;
        self.client.put(&marker, id.clone().into()).await?;
        let target = Target { objects: self.client.clone(), bucket: bucket.clone(), path: path.clone(), id, marker };
        Ok(Box::new(BucketUpload { target: Arc::new(target), parts: Arc::default() }))
    }

    /// Aborts the uploads whose markers are among these objects.
    pub(super) async fn abort_uploads(&self, objects: &[ObjectMeta]) -> Result<()> {
        let Backend::Bucket(bucket) = &self.backend else { return Ok(()) };
        for marker in objects.iter().map(|object| &object.location) {
            let Some(path) = marker.as_ref().strip_suffix(MARKER_SUFFIX) else { continue };
            let Some(id) = self.read(marker).await? else { continue };
            let id = String::from_utf8_lossy(&id).into_owned();
            match bucket.abort_multipart(&Path::parse(path)?, &id).await {
                Ok(()) | Err(Error::NotFound { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Removes whatever is left of a folder on a volume.
    pub(super) async fn remove_folder(&self, prefix: &Path) -> Result<()> {
        let Backend::Volume(volume, _) = &self.backend else { return Ok(()) };
        match tokio::fs::remove_dir_all(volume.path_to_filesystem(prefix)?).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(Error::Generic { store: "volume", source: error.into() })
            }
            _ => Ok(()),
        }
    }

    /// Removes a volume's uploads from before this gateway started. No other gateway uses the volume, so they will
    /// never finish. This blocks on the disk.
    pub fn remove_uploads_from_before(&self, start: SystemTime) {
        let Backend::Volume(_, directory) = &self.backend else { return };
        for entry in walkdir::WalkDir::new(&**directory).into_iter().flatten() {
            let name = entry.file_name().to_string_lossy();
            let is_upload = name.rsplit_once('#').is_some_and(|(_, number)| number.parse::<u64>().is_ok());
            if is_upload && entry.metadata().is_ok_and(|found| found.modified().is_ok_and(|time| time < start)) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }
}

struct Target {
    objects: Arc<dyn ObjectStore>,
    bucket: Arc<dyn MultipartStore>,
    path: Path,
    id: MultipartId,
    marker: Path,
}

struct BucketUpload {
    target: Arc<Target>,
    /// Each is set once it has arrived.
    parts: Arc<Mutex<Vec<Option<PartId>>>>,
}

impl std::fmt::Debug for BucketUpload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "upload of {}", self.target.path)
    }
}

#[async_trait::async_trait]
impl MultipartUpload for BucketUpload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let index = self.parts.lock().len();
        self.parts.lock().push(None);
        let target = self.target.clone();
        let parts = self.parts.clone();
        async move {
            let part = target.bucket.put_part(&target.path, &target.id, index, data).await?;
            parts.lock()[index] = Some(part);
            Ok(())
        }
        .boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let Target { objects, bucket, path, id, marker } = &*self.target;
        let parts = self.parts.lock().drain(..).collect::<Option<_>>();
        let parts = parts.ok_or_else(|| Error::Generic { store: "bucket", source: "a part is missing".into() })?;
        let completed = bucket.complete_multipart(path, id, parts).await?;
        objects.delete(marker).await?;
        Ok(completed)
    }

    async fn abort(&mut self) -> Result<()> {
        let Target { objects, bucket, path, id, marker } = &*self.target;
        bucket.abort_multipart(path, id).await?;
        objects.delete(marker).await
    }
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;

    use super::*;

    /// As a gateway that is killed leaves it.
    async fn leave_unfinished(store: &Store, path: &Path) {
        let mut upload = store.start_upload(path).await.unwrap();
        upload.put_part("secret".into()).await.unwrap();
        std::mem::forget(upload);
    }

    #[tokio::test]
    async fn an_unfinished_upload_on_a_volume_goes_with_its_folder_or_the_next_start() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::local(directory.path()).unwrap();
        let files = || walkdir::WalkDir::new(&directory).into_iter().flatten().filter(|it| it.path().is_file()).count();
        for tenant in ["a", "b"] {
            leave_unfinished(&store, &Store::path(tenant, &["sessions", "s", "workspace.tar"])).await;
        }
        store.delete_all(&Store::path("a", &[])).await.unwrap();
        store.remove_uploads_from_before(SystemTime::UNIX_EPOCH);
        assert_eq!(files(), 1);
        store.remove_uploads_from_before(SystemTime::now() + std::time::Duration::from_secs(1));
        assert_eq!(files(), 0);
    }

    #[tokio::test]
    async fn an_unfinished_upload_in_a_bucket_goes_with_its_folder() {
        let bucket = Arc::new(InMemory::new());
        let store = Store { client: bucket.clone(), backend: Backend::Bucket(bucket.clone()) };
        let path = Store::path("a", &["workspace.tar"]);
        leave_unfinished(&store, &path).await;
        let id = store.read(&Store::path("a", &["workspace.tar.upload"])).await.unwrap().unwrap();
        store.delete_all(&Store::path("a", &[])).await.unwrap();
        assert!(bucket.put_part(&path, &String::from_utf8(id.into()).unwrap(), 1, "more".into()).await.is_err());
    }
}
