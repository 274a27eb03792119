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
/// What an entry is assumed to take in a page beyond its line.
const ENTRY_OVERHEAD_BYTES: usize = 1024;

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

/// The records of one segment that match a query.
pub(super) struct SegmentEntries {
    /// The time of the segment's earliest record, matching or not, in microseconds.
    segment_start: i64,
    pub entries: Vec<Entry>,
}

impl Entry {
    /// `None` if the line is not a record, or does not match.
    fn parse_matching(line: &str, query: &Query) -> Option<Self> {
        let record: Record = serde_json::from_str(line).ok()?;
        if !query.matches(&record) {
            return None;
        }
        let Link { writer, seq, .. } = serde_json::from_str(line).ok()?;
        let position = format!("{:020}-{writer}-{seq:020}", record.time.timestamp_micros());
        Some(Self { record, line: line.to_owned(), position })
    }

    fn microsecond(&self) -> i64 {
        self.record.time.timestamp_micros()
    }
}

fn time_of_position(position: &str) -> Option<Timestamp> {
    let microsecond = position.split('-').next()?.parse().ok()?;
    Timestamp::from_microsecond(microsecond).ok()
}

impl Query {
    fn overlaps_day(&self, day: &str) -> bool {
        self.since.is_none_or(|since| day >= day_of(since).as_str())
            && self.until.is_none_or(|until| day <= day_of(until).as_str())
    }

    fn overlaps_segment(&self, segment: &Segment) -> bool {
        self.since.is_none_or(|since| segment.last >= since.as_microsecond())
            && self.until.is_none_or(|until| segment.first < until.as_microsecond())
    }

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
        let query = Query { since: query.since.max(time_of_position(after)), ..query.clone() };
        // The earliest records so far. It holds one more than a page, to tell whether another page follows.
        let mut found = BTreeMap::<String, Entry>::new();
        let segments = self.segments(&query).await?;
        let mut reads = pin!(segments.map_ok(|segment| self.read(segment, &query)).try_buffered(8));
        while let Some(SegmentEntries { segment_start, entries }) = reads.try_next().await? {
            // Segments come in the order of their start, so no later one has a record from before this one's start.
            let is_full = found.len() > size;
            if is_full && found.values().next_back().is_some_and(|last| last.microsecond() < segment_start) {
                break;
            }
            for entry in entries {
                if entry.position.as_str() > after {
                    found.insert(entry.position.clone(), entry);
                }
            }
            while found.len() > size + 1 {
                found.pop_last();
            }
        }

        let total = found.len();
        let mut page = Vec::new();
        let mut bytes = 0;
        for entry in found.into_values().take(size) {
            bytes += entry.line.len() + ENTRY_OVERHEAD_BYTES;
            if bytes > MAX_PAGE_BYTES {
                break;
            }
            page.push(entry);
        }
        let has_more = page.len() < total;
        let next = if has_more { page.last().map(|last| last.position.clone()) } else { None };
        Ok((page, next))
    }

    /// Gives every record to `each` in order, holding only those that a later segment may still precede.
    pub async fn for_each(&self, query: &Query, mut each: impl FnMut(&Record)) -> store::Result<()> {
        let mut held = BTreeMap::<String, Record>::new();
        let segments = self.segments(query).await?;
        let mut reads = pin!(segments.map_ok(|segment| self.read(segment, query)).try_buffered(8));
        while let Some(SegmentEntries { segment_start, entries }) = reads.try_next().await? {
            while let Some(earliest) = held.first_entry()
                && earliest.get().time.timestamp_micros() < segment_start
            {
                each(&earliest.remove());
            }
            held.extend(entries.into_iter().map(|entry| (entry.position, entry.record)));
        }
        held.values().for_each(each);
        Ok(())
    }

    /// The segments that may hold records for the query, in the order of their earliest records.
    pub(super) async fn segments<'a>(
        &'a self,
        query: &'a Query,
    ) -> store::Result<impl Stream<Item = store::Result<Segment>> + 'a> {
        let mut days = self.days(&query.tenant).await?;
        days.retain(|day| query.overlaps_day(day));
        let list_day = move |day: String| async move {
            let mut folder = Store::path(&query.tenant, &["audit", "days", &day]);
            if let Some(thread) = &query.thread {
                folder = folder.join(short_hash([thread]));
            }
            let paths = self.segment_paths(&folder).await?;
            let mut segments: Vec<_> = paths.into_iter().filter_map(Segment::parse).collect();
            segments.retain(|segment| query.overlaps_segment(segment));
            segments.sort_by_key(|segment| segment.first);
            store::Result::Ok(stream::iter(segments).map(Ok))
        };
        // One thread's day is a short listing, while a whole tenant's can be very long.
        let days_at_once = if query.thread.is_some() { 16 } else { 1 };
        Ok(stream::iter(days).map(list_day).buffered(days_at_once).try_flatten())
    }

    pub(super) async fn read(&self, segment: Segment, query: &Query) -> store::Result<SegmentEntries> {
        let bytes = self.store.read(&segment.path).await?.unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let entries = text.lines().filter_map(|line| Entry::parse_matching(line, query)).collect();
        Ok(SegmentEntries { segment_start: segment.first, entries })
    }
}
