//! The records in the store, and how they get there and leave.
//!
//! A segment holds one thread's records of one spool file, under `audit/days/DAY/THREAD/`. So listing a thread reads
//! nothing of any other, and retention deletes whole days.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::{ObjectStoreExt, path::Path};
use thimble_audit::{NO_TENANT, Record};
use thimble_model::names::short_hash;

use super::{
    Spool,
    chain::{Head, Signer},
    follow::Followed,
    heads::LastWritten,
    segment::Segment,
};
use crate::store::{self, Store};

#[derive(Clone)]
pub struct Trail {
    pub(super) store: Store,
    pub(super) signer: Arc<Signer>,
    retention: Duration,
    /// Locked while a spool is shipped, so that no two tasks extend a chain at once.
    shipping: Arc<tokio::sync::Mutex<()>>,
    pub(super) followed: Arc<Followed>,
    pub(super) last_written: Arc<LastWritten>,
}

pub(super) fn day_of(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d").to_string()
}

pub(super) fn folder_of(record: &Record) -> Path {
    Store::path(&record.tenant, &["audit", "days", &day_of(record.timestamp()), &short_hash([&record.thread])])
}

/// The object that holds the time up to which a tenant's records were purged.
fn purge_marker_path(tenant: &str) -> Path {
    Store::path(NO_TENANT, &["purges", tenant])
}

/// A record, and the line of the spool that it was read from.
struct Spooled {
    record: Record,
    line: String,
}

/// A segment that is yet to be stored. Its times are in microseconds.
struct NewSegment {
    first: i64,
    last: i64,
    first_seq: u64,
    text: String,
}

fn records_by_tenant(batch_name: &str, bytes: &[u8]) -> BTreeMap<String, Vec<Spooled>> {
    let mut by_tenant = BTreeMap::<String, Vec<Spooled>>::new();
    for line in String::from_utf8_lossy(bytes).split_inclusive('\n') {
        // A last line without its end is from a write that failed.
        let Some(line) = line.strip_suffix('\n') else { continue };
        match serde_json::from_str::<Record>(line) {
            Ok(record) => {
                let tenant = record.tenant.clone();
                by_tenant.entry(tenant).or_default().push(Spooled { record, line: line.to_owned() });
            }
            Err(error) => tracing::error!(%error, batch = batch_name, "a line of the spool is damaged"),
        }
    }
    by_tenant
}

/// Adds the records to the chain that ends at `head`, and returns their signed lines as one segment for each folder.
fn sign_into_segments(signer: &Signer, head: &mut Head, records: Vec<Spooled>) -> BTreeMap<Path, NewSegment> {
    let mut segments = BTreeMap::new();
    for Spooled { record, line } in records {
        let signed_line = signer.link(head, &line, &day_of(record.timestamp()));
        let time = record.time.timestamp_micros();
        let empty = NewSegment { first: time, last: time, first_seq: head.seq, text: String::new() };
        let segment = segments.entry(folder_of(&record)).or_insert(empty);
        segment.first = segment.first.min(time);
        segment.last = segment.last.max(time);
        segment.text.push_str(&signed_line);
        segment.text.push('\n');
        // Commands that are waiting for this core go first.
        std::thread::yield_now();
    }
    segments
}

impl Trail {
    pub fn new(store: Store, seed: &[u8], retention: Duration) -> anyhow::Result<Self> {
        Ok(Self {
            store,
            signer: Arc::new(Signer::new(seed)?),
            retention,
            shipping: Arc::default(),
            followed: Arc::default(),
            last_written: Arc::default(),
        })
    }

    /// Moves what is now in the spool to the store. After a crash midway, it writes the same objects again.
    pub async fn ship(&self, spool: &Spool) -> anyhow::Result<()> {
        let _only_one = self.shipping.lock().await;
        while let Some((batch, is_last)) = spool.oldest().await? {
            let bytes = tokio::fs::read(spool.path_of(&batch)).await?;
            let by_tenant = records_by_tenant(&batch.name, &bytes);
            let (writer, name) = spool.identify(&batch);
            let tenants =
                stream::iter(by_tenant).map(|(tenant, records)| self.extend_chain(tenant, writer, name, records));
            tenants.buffer_unordered(16).try_collect::<()>().await?;
            spool.remove(batch).await?;
            if is_last {
                break;
            }
        }
        Ok(())
    }

    async fn extend_chain(
        &self,
        tenant: String,
        writer: &str,
        batch: &str,
        mut records: Vec<Spooled>,
    ) -> anyhow::Result<()> {
        let (heads, purged_until) =
            tokio::try_join!(self.heads_to_extend(&tenant, writer), self.purged_until(&tenant))?;
        if let Some(purged_until) = purged_until {
            records.retain(|spooled| spooled.record.timestamp() > purged_until);
        }
        if records.is_empty() {
            return Ok(());
        }
        let mut head = match heads.newest() {
            Some(head) => head.clone(),
            None => Head { tenant, writer: writer.to_owned(), ..Head::default() },
        };
        let was_shipped_before = head.batch == batch;
        if was_shipped_before {
            return Ok(self.delete_older_heads(&heads).await?);
        }
        batch.clone_into(&mut head.batch);
        let signer = self.signer.clone();
        let (head, segments) = tokio::task::spawn_blocking(move || {
            let segments = sign_into_segments(&signer, &mut head, records);
            (head, segments)
        })
        .await?;
        let writes = stream::iter(segments).map(|(folder, segment)| async move {
            let name = Segment::name(segment.first, segment.last, writer, segment.first_seq, segment.first_seq);
            self.store.client.put(&folder.join(name), segment.text.into()).await.map(drop)
        });
        writes.buffer_unordered(16).try_collect::<()>().await?;
        // The head is written last, so every record that it counts is in the store.
        self.replace_heads(heads, head).await
    }

    /// Keeps out of the store the tenant's records up to this time, which other parts and replicas may still hold.
    pub async fn mark_purged_until(&self, tenant: &str, until: Timestamp) -> store::Result<()> {
        self.store.client.put(&purge_marker_path(tenant), until.to_string().into()).await.map(drop)
    }

    async fn purged_until(&self, tenant: &str) -> store::Result<Option<Timestamp>> {
        let marker = self.store.read(&purge_marker_path(tenant)).await?;
        Ok(marker.and_then(|text| String::from_utf8_lossy(&text).parse().ok()))
    }

    /// Days before this one are past their retention.
    pub(super) fn first_retained_day(&self) -> String {
        let start = Timestamp::now().checked_sub(self.retention).unwrap_or_default();
        day_of(start.max(Timestamp::UNIX_EPOCH))
    }

    pub(super) async fn days(&self, tenant: &str) -> store::Result<Vec<String>> {
        self.store.folders(&Store::path(tenant, &["audit", "days"])).await
    }

    pub async fn enforce_retention(&self, tenant: &str) -> store::Result<()> {
        let first_retained_day = self.first_retained_day();
        for day in self.days(tenant).await? {
            if day < first_retained_day {
                self.store.delete_all(&Store::path(tenant, &["audit", "days", &day])).await?;
            }
        }
        Ok(())
    }
}
