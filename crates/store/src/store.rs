//! The one store, and where things are in it. docs/storage.md describes the layout, which later versions must read.

use std::{path::PathBuf, sync::Arc};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use object_store::{
    ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig, WriteMultipart, local::LocalFileSystem,
    multipart::MultipartStore, path::Path, prefix::PrefixStore,
};
use thimble_proto::{Reason, Refusal};

use crate::bucket;

#[derive(Clone, Default, clap::Args)]
#[group(id = "store")]
pub struct Settings {
    /// Holds the audit spool and, without a bucket, the store
    #[arg(long)]
    pub data_dir: PathBuf,
    /// An S3 bucket. The usual AWS_* variables give its region, endpoint and credentials
    #[arg(long)]
    pub s3_bucket: Option<String>,
    #[arg(long, default_value = "")]
    pub s3_prefix: String,
    /// More CAs to trust for the bucket, in PEM
    #[arg(long, allow_hyphen_values = true)]
    pub s3_ca: Option<String>,
    /// Send a SHA-256 checksum with each upload, as Object Lock requires
    #[arg(long)]
    pub s3_checksums: bool,
}

#[derive(Clone)]
pub struct Store {
    pub client: Arc<dyn ObjectStore>,
    pub(crate) backend: Backend,
}

#[derive(Clone)]
pub(crate) enum Backend {
    Volume(Arc<LocalFileSystem>, Arc<PathBuf>),
    Bucket(Arc<dyn MultipartStore>),
}

/// Archives leave a tenth of a volume free, up to a maximum, since without room for audit records no tenant can work.
const RESERVE_DIVISOR: u64 = 10;
const MAX_RESERVED_BYTES: u64 = 2 << 30;

/// Of an upload in parts. S3 allows 10,000 of them, so this bounds an object at 80 GiB.
pub const PART_BYTES: usize = 8 << 20;

pub type Result<T> = object_store::Result<T>;

/// Logs a failure of the store, and returns the refusal for the caller, which leaves the cause out.
pub fn unavailable(error: impl std::error::Error) -> Refusal {
    tracing::warn!(error = thimble_model::text::with_causes(&error), "the store failed");
    Reason::StorageUnavailable.because("The store cannot be reached or written. The gateway's log has the cause.")
}

impl Store {
    pub fn open(settings: &Settings) -> anyhow::Result<Self> {
        Self::open_with(settings, bucket::PATIENT)
    }

    pub(crate) fn open_with(settings: &Settings, retry: RetryConfig) -> anyhow::Result<Self> {
        let Some(name) = &settings.s3_bucket else { return Self::local(&settings.data_dir.join("store")) };
        let s3 = bucket::connect(name, settings, retry)?;
        let bucket = Arc::new(PrefixStore::new(s3, settings.s3_prefix.as_str()));
        Ok(Self { client: bucket.clone(), backend: Backend::Bucket(bucket) })
    }

    pub fn local(directory: &std::path::Path) -> anyhow::Result<Self> {
        std::fs::create_dir_all(directory).with_context(|| format!("cannot make {}", directory.display()))?;
        let volume =
            Arc::new(LocalFileSystem::new_with_prefix(directory)?.with_automatic_cleanup(true).with_fsync(true));
        Ok(Self { client: volume.clone(), backend: Backend::Volume(volume, Arc::new(directory.to_owned())) })
    }

    /// Whether there is room for more archives. A bucket always has room.
    pub fn has_room(&self) -> bool {
        let Backend::Volume(_, directory) = &self.backend else { return true };
        let Ok(volume) = rustix::fs::statvfs(directory.as_path()) else { return true };
        let free_bytes = volume.f_bavail * volume.f_frsize;
        let total_bytes = volume.f_blocks * volume.f_frsize;
        free_bytes > (total_bytes / RESERVE_DIVISOR).min(MAX_RESERVED_BYTES)
    }

    pub fn tenants() -> Path {
        Path::from_iter(["v1", "tenants"])
    }

    /// A path in a tenant's folder. Each part is escaped to one path segment, even if it has a `/`.
    pub fn path(tenant: &str, parts: &[&str]) -> Path {
        let mut path = Self::tenants().join(tenant);
        for part in parts {
            path = path.join(*part);
        }
        path
    }

    /// `None` only if the object is known not to exist. Callers act on that for good, so any doubt is an error.
    pub async fn read(&self, path: &Path) -> Result<Option<bytes::Bytes>> {
        let outcome = self.get(path).await;
        if !matches!(outcome, Err(object_store::Error::PermissionDenied { .. })) {
            return outcome;
        }
        // S3 answers 403 for a missing key unless the caller may list the whole bucket. A listing of the key's own
        // folder tells that from a real denial.
        let Ok(folder) = self.client.list_with_delimiter(path.parent().as_ref()).await else { return outcome };
        let exists = folder.objects.iter().any(|object| object.location == *path);
        // It may have been written since the first try.
        if exists { self.get(path).await } else { Ok(None) }
    }

    async fn get(&self, path: &Path) -> Result<Option<bytes::Bytes>> {
        match self.client.get(path).await {
            Ok(found) => found.bytes().await.map(Some),
            // A bucket that is missing has the same status as a key, and says nothing of the data.
            Err(object_store::Error::NotFound { source, .. })
                if !source.to_string().contains("<Code>NoSuchBucket</Code>") =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// The names of the folders directly below a prefix, in order.
    pub async fn folders(&self, prefix: &Path) -> Result<Vec<String>> {
        let found = self.client.list_with_delimiter(Some(prefix)).await?.common_prefixes;
        let mut names: Vec<_> = found.iter().filter_map(|folder| folder.filename().map(str::to_owned)).collect();
        names.sort();
        Ok(names)
    }

    pub async fn objects(&self, prefix: &Path) -> Result<Vec<ObjectMeta>> {
        self.client.list(Some(prefix)).try_collect().await
    }

    /// In ranges, since one request for a large object would outlast the store's timeout.
    pub fn read_in_ranges(&self, object: &ObjectMeta) -> BoxStream<'static, Result<bytes::Bytes>> {
        const RANGE_BYTES: usize = PART_BYTES / 2;
        let client = self.client.clone();
        let path = object.location.clone();
        let size = object.size;
        let read = move |start: u64| {
            let client = client.clone();
            let path = path.clone();
            async move { client.get_range(&path, start..size.min(start + RANGE_BYTES as u64)).await }
        };
        futures::stream::iter((0..size).step_by(RANGE_BYTES)).map(read).buffered(3).boxed()
    }

    /// Through this gateway, since S3 copies no object over 5 GB by itself.
    pub async fn copy(&self, object: &ObjectMeta, to: &Path) -> Result<()> {
        let mut ranges = self.read_in_ranges(object);
        if object.size <= PART_BYTES as u64 {
            return self.client.put(to, ranges.try_collect::<Vec<_>>().await?.into_iter().collect()).await.map(drop);
        }
        let mut writer = WriteMultipart::new_with_chunk_size(self.start_upload(to).await?, PART_BYTES);
        while let Some(range) = ranges.try_next().await? {
            writer.wait_for_capacity(2).await?;
            writer.put(range);
        }
        writer.finish().await.map(drop)
    }

    /// Whether several gateways may be using it.
    pub fn is_shared(&self) -> bool {
        matches!(self.backend, Backend::Bucket(_))
    }

    /// One that is gone already is no error.
    pub async fn delete(&self, path: &Path) -> Result<()> {
        match self.client.delete(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            outcome => outcome,
        }
    }

    /// Deletes unfinished uploads too. Returns how many objects there were.
    pub async fn delete_all(&self, prefix: &Path) -> Result<u64> {
        let objects = self.objects(prefix).await?;
        self.abort_uploads(&objects).await?;
        let paths = futures::stream::iter(objects).map(|object| Ok(object.location)).boxed();
        let mut outcomes = self.client.delete_stream(paths);
        let mut deleted = 0;
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Ok(_) => deleted += 1,
                Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        self.remove_folder(prefix).await?;
        Ok(deleted)
    }
}
