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
    segment::Segment,
};
use crate::store::{self, Store};

#[derive(Clone)]
pub struct Trail {
    pub(super) store: Store,
    pub(super) signer: Arc<Signer>,
    retention: Duration,
    shipping: Arc<tokio::sync::Mutex<()>>,
    pub(super) followed: Arc<Followed>,
}

pub(super) fn day_of(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d").to_string()
}

pub(super) fn folder_of(record: &Record) -> Path {
    Store::path(&record.tenant, &["audit", "days", &day_of(record.timestamp()), &short_hash([&record.thread])])
}

fn purge_mark(tenant: &str) -> Path {
    Store::path(NO_TENANT, &["purges", tenant])
}

impl Trail {
    pub fn new(store: Store, seed: &[u8], retention: Duration) -> anyhow::Result<Self> {
        Ok(Self {
            store,
            signer: Arc::new(Signer::new(seed)?),
            retention,
            shipping: Arc::default(),
            followed: Arc::default(),
        })
    }

    /// Moves what is now in the spool to the store. After a crash midway, it writes the same objects again.
    pub async fn ship(&self, spool: &Spool) -> anyhow::Result<()> {
        let _only_one = self.shipping.lock().await;
        while let Some((batch, is_last)) = spool.oldest().await? {
            let text = tokio::fs::read(spool.path_of(&batch)).await?;
            let mut by_tenant = BTreeMap::<String, Vec<_>>::new();
            for line in String::from_utf8_lossy(&text).split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'))
            {
                match serde_json::from_str::<Record>(line) {
                    Ok(record) => by_tenant.entry(record.tenant.clone()).or_default().push((record, line.to_owned())),
                    Err(error) => tracing::error!(%error, batch = batch.name, "a line of the spool is damaged"),
                }
            }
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
        mut records: Vec<(Record, String)>,
    ) -> anyhow::Result<()> {
        let head_path = Store::path(&tenant, &["audit", "heads", &format!("{writer}.json")]);
        let (stored, purged_until) = tokio::try_join!(self.store.read(&head_path), self.purged_until(&tenant))?;
        records.retain(|(record, _)| purged_until.is_none_or(|until| record.timestamp() > until));
        if records.is_empty() {
            return Ok(());
        }
        let stored = stored.and_then(|line| self.read_head(&line, &tenant));
        let mut head = stored.filter(|head| head.writer == writer).unwrap_or(Head {
            tenant,
            writer: writer.to_owned(),
            ..Head::default()
        });
        if head.batch == batch {
            return Ok(());
        }
        batch.clone_into(&mut head.batch);
        let signer = self.signer.clone();
        let (head, segments) = tokio::task::spawn_blocking(move || {
            let mut segments = BTreeMap::<Path, (i64, i64, u64, String)>::new();
            for (record, line) in records {
                let (time, line) =
                    (record.time.timestamp_micros(), signer.link(&mut head, &line, &day_of(record.timestamp())));
                let (first, last, _, text) =
                    segments.entry(folder_of(&record)).or_insert((time, time, head.seq, String::new()));
                (*first, *last) = (time.min(*first), time.max(*last));
                text.extend([&line, "\n"]);
                // Commands that are waiting for this core go first.
                std::thread::yield_now();
            }
            (head, segments)
        })
        .await?;
        let writes = stream::iter(segments).map(|(folder, (first, last, seq, text))| async move {
            self.store
                .client
                .put(&folder.join(Segment::name((first, last), writer, (seq, seq))), text.into())
                .await
                .map(drop)
        });
        writes.buffer_unordered(16).try_collect::<()>().await?;
        self.store.client.put(&head_path, self.signer.sign(&serde_json::to_string(&head)?).into()).await?;
        Ok(())
    }

    /// Keeps out of the store the tenant's records up to this time, which other parts and replicas may still hold.
    pub async fn refuse_until(&self, tenant: &str, until: Timestamp) -> store::Result<()> {
        self.store.client.put(&purge_mark(tenant), until.to_string().into()).await.map(drop)
    }

    async fn purged_until(&self, tenant: &str) -> store::Result<Option<Timestamp>> {
        let mark = self.store.read(&purge_mark(tenant)).await?;
        Ok(mark.and_then(|text| String::from_utf8_lossy(&text).parse().ok()))
    }

    pub(super) fn read_head(&self, line: &[u8], tenant: &str) -> Option<Head> {
        let line = std::str::from_utf8(line).ok().filter(|line| self.signer.has_signed(line))?;
        serde_json::from_str(line).ok().filter(|head: &Head| head.tenant == tenant)
    }

    /// Days before this one are past their retention.
    pub(super) fn horizon(&self) -> String {
        day_of(Timestamp::now().checked_sub(self.retention).unwrap_or_default().max(Timestamp::UNIX_EPOCH))
    }

    pub(super) async fn days(&self, tenant: &str) -> store::Result<Vec<String>> {
        self.store.folders(&Store::path(tenant, &["audit", "days"])).await
    }

    pub async fn enforce_retention(&self, tenant: &str) -> store::Result<()> {
        let horizon = self.horizon();
        for day in self.days(tenant).await?.iter().filter(|day| **day < horizon) {
            self.store.delete_all(&Store::path(tenant, &["audit", "days", day])).await?;
        }
        Ok(())
    }
}
