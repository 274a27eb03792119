//! Reads a tenant's records, oldest first.

use std::{collections::BTreeMap, pin::pin};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use thimble_audit::{Kind, Record};
use thimble_model::names::short_hash;
use thimble_policy::Verdict;

use super::{Trail, chain::Link, segment::Segment, shipping::day_of};
use crate::store::{self, Store};

/// Leaves room in a gRPC message of the default size.
const MAX_PAGE_BYTES: usize = 3 << 20;

#[derive(Clone, Default)]
pub struct Query {
    pub tenant: String,
    pub thread: Option<String>,
    pub agent: Option<String>,
    pub verdict: Option<Verdict>,
    /// Empty means every kind.
    pub kinds: Vec<Kind>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

pub struct Entry {
    pub record: Record,
    pub line: String,
    /// Orders records as text, and so serves as a page token.
    pub position: String,
}

impl Query {
    fn matches(&self, record: &Record) -> bool {
        record.tenant == self.tenant
            && self.thread.as_ref().is_none_or(|thread| *thread == record.thread)
            && self.agent.as_ref().is_none_or(|agent| *agent == record.agent)
            && self.verdict.is_none_or(|verdict| Some(verdict) == record.verdict)
            && (self.kinds.is_empty() || self.kinds.contains(&record.kind))
            && self.since.is_none_or(|since| record.timestamp() >= since)
            && self.until.is_none_or(|until| record.timestamp() < until)
    }
}

impl Trail {
    /// Up to `size` records after a position, and the token of the next page if there may be one.
    pub async fn page(&self, query: &Query, after: &str, size: usize) -> store::Result<(Vec<Entry>, Option<String>)> {
        let resumed = after.split('-').next().and_then(|time| Timestamp::from_microsecond(time.parse().ok()?).ok());
        let query = Query { since: query.since.max(resumed), ..query.clone() };
        let mut found = BTreeMap::<String, Entry>::new();
        let mut segments =
            pin!(self.segments(&query).await?.map_ok(|segment| self.read(segment, &query)).try_buffered(8));
        while let Some((first, entries)) = segments.try_next().await? {
            // Segments come by their first record, so no later one can have anything earlier than this.
            if found.len() > size
                && found.values().next_back().is_some_and(|last| last.record.time.timestamp_micros() < first)
            {
                break;
            }
            found.extend(
                entries
                    .into_iter()
                    .filter(|entry| *entry.position > *after)
                    .map(|entry| (entry.position.clone(), entry)),
            );
            while found.len() > size + 1 {
                found.pop_last();
            }
        }
        let (total, mut bytes) = (found.len(), 0);
        let fits = |entry: &Entry| {
            bytes += entry.line.len() + 1024;
            bytes <= MAX_PAGE_BYTES
        };
        let page: Vec<_> = found.into_values().take(size).take_while(fits).collect();
        let next = page.last().filter(|_| page.len() < total).map(|last| last.position.clone());
        Ok((page, next))
    }

    /// Gives every record to `each` in order, holding only those that a later segment may still precede.
    pub async fn for_each(&self, query: &Query, mut each: impl FnMut(&Record)) -> store::Result<()> {
        let mut held = BTreeMap::<String, Record>::new();
        let mut segments =
            pin!(self.segments(query).await?.map_ok(|segment| self.read(segment, query)).try_buffered(8));
        while let Some((first, entries)) = segments.try_next().await? {
            while let Some(earliest) = held.first_entry().filter(|entry| entry.get().time.timestamp_micros() < first) {
                each(&earliest.remove());
            }
            held.extend(entries.into_iter().map(|entry| (entry.position, entry.record)));
        }
        held.values().for_each(each);
        Ok(())
    }

    /// By the time of their first record.
    pub(super) async fn segments<'a>(
        &'a self,
        query: &'a Query,
    ) -> store::Result<impl Stream<Item = store::Result<Segment>> + 'a> {
        let mut days = self.days(&query.tenant).await?;
        days.retain(|day| {
            query.since.is_none_or(|since| *day >= day_of(since))
                && query.until.is_none_or(|until| *day <= day_of(until))
        });
        let list = move |day: String| async move {
            let folder = Store::path(&query.tenant, &["audit", "days", &day]);
            let folder = query.thread.iter().fold(folder, |folder, thread| folder.join(short_hash([thread])));
            let paths = self.segment_paths(&folder).await?.into_iter();
            let mut segments: Vec<_> = paths.filter_map(Segment::at).collect();
            segments.retain(|segment| {
                query.since.is_none_or(|since| segment.last >= since.as_microsecond())
                    && query.until.is_none_or(|until| segment.first < until.as_microsecond())
            });
            segments.sort_by_key(|segment| segment.first);
            store::Result::Ok(stream::iter(segments).map(Ok))
        };
        Ok(stream::iter(days).map(list).buffered(if query.thread.is_some() { 16 } else { 1 }).try_flatten())
    }

    pub(super) async fn read(&self, segment: Segment, query: &Query) -> store::Result<(i64, Vec<Entry>)> {
        let text = self.store.read(&segment.path).await?.unwrap_or_default();
        let entry = |line: &str| {
            let record = serde_json::from_str(line).ok().filter(|record| query.matches(record))?;
            let Link { writer, seq, .. } = serde_json::from_str(line).ok()?;
            Some(Entry {
                position: format!("{:020}-{writer}-{seq:020}", record.time.timestamp_micros()),
                record,
                line: line.to_owned(),
            })
        };
        Ok((segment.first, String::from_utf8_lossy(&text).lines().filter_map(entry).collect()))
    }
}
