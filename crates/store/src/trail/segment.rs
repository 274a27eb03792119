//! The objects that hold records, and how small ones are merged, as a busy thread makes one every second.
//!
//! A merged segment replaces all of its folder's and writer's segments within its range of sequence numbers. Readers
//! skip those, and only a later round deletes them. So every record is read exactly once, even after a crash or by a
//! reader that listed the folder before the merge.

use std::{collections::HashMap, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::{ObjectMeta, ObjectStoreExt, path::Path};

use super::{Trail, shipping::day_of};
use crate::store::{self, Store};

/// Only segments this old are merged, which is older than any that a follower still looks for.
const MIN_AGE: Duration = Duration::from_hours(2);
/// How long a merged segment must have existed before the segments that it replaces are deleted.
const DELETION_DELAY: Duration = Duration::from_mins(30);
/// Days before this are not searched for segments to merge.
const LOOK_BACK: Duration = Duration::from_hours(3 * 24);
const MAX_MERGED_BYTES: u64 = 1 << 20;

/// What a segment's name says.
pub(super) struct Segment {
    pub path: Path,
    /// The times of its earliest and latest record, in microseconds.
    pub first: i64,
    pub last: i64,
    writer: String,
    /// The sequence number of its first record.
    first_seq: u64,
    /// The `first_seq` of the last segment that was merged into it, or its own if it is not merged.
    last_part_seq: u64,
}

impl Segment {
    pub fn name(first: i64, last: i64, writer: &str, first_seq: u64, last_part_seq: u64) -> String {
        format!("{first}-{last}-{writer}-{first_seq}-{last_part_seq}.jsonl")
    }

    /// `None` if the object's name is not that of a segment.
    pub fn parse(path: Path) -> Option<Self> {
        let fields: Vec<_> = path.filename()?.strip_suffix(".jsonl")?.split('-').collect();
        let [first, last, writer, first_seq, last_part_seq] = fields[..] else { return None };
        Some(Self {
            first: first.parse().ok()?,
            last: last.parse().ok()?,
            writer: writer.to_owned(),
            first_seq: first_seq.parse().ok()?,
            last_part_seq: last_part_seq.parse().ok()?,
            path,
        })
    }

    fn is_merged(&self) -> bool {
        self.first_seq < self.last_part_seq
    }
}

struct Listed {
    segment: Segment,
    object: ObjectMeta,
    /// When the merged segment that replaces it was written, in microseconds.
    replaced_at: Option<i64>,
}

struct Listing {
    /// The segments of each folder and writer, in order.
    groups: Vec<Vec<Listed>>,
    /// The objects that are not segments.
    others: Vec<Path>,
}

impl Listing {
    fn new(objects: Vec<ObjectMeta>) -> Self {
        let mut groups = HashMap::<_, Vec<_>>::new();
        let mut others = Vec::new();
        for object in objects {
            let Some(segment) = Segment::parse(object.location.clone()) else {
                others.push(object.location);
                continue;
            };
            let folder_and_writer = (segment.path.parent(), segment.writer.clone());
            groups.entry(folder_and_writer).or_default().push(Listed { segment, object, replaced_at: None });
        }
        for group in groups.values_mut() {
            // A merged segment comes just before the segments that it replaces.
            group.sort_by_key(|listed| (listed.segment.first_seq, !listed.segment.is_merged()));
            mark_replaced(group);
        }
        Self { groups: groups.into_values().collect(), others }
    }
}

fn mark_replaced(group: &mut [Listed]) {
    let mut last_merged: Option<&Listed> = None;
    for listed in group {
        if listed.segment.is_merged() {
            last_merged = Some(listed);
        } else if let Some(merged) = last_merged
            && listed.segment.first_seq <= merged.segment.last_part_seq
        {
            listed.replaced_at = Some(merged.object.last_modified.timestamp_micros());
        }
    }
}

/// Splits a group into runs of neighbours that can become one segment. A segment that is not due is a run by itself.
fn runs_to_merge(group: &[Listed], now: Timestamp) -> Vec<&[Listed]> {
    let due_before = (now - MIN_AGE).as_microsecond();
    let is_due = |listed: &Listed| {
        !listed.segment.is_merged() && listed.replaced_at.is_none() && listed.segment.last < due_before
    };
    let mut run_bytes = 0;
    let continues_run = |previous: &Listed, next: &Listed| {
        run_bytes += previous.object.size;
        let continues = is_due(previous) && is_due(next) && run_bytes + next.object.size <= MAX_MERGED_BYTES;
        if !continues {
            run_bytes = 0;
        }
        continues
    };
    group.chunk_by(continues_run).collect()
}

impl Trail {
    /// The objects that a reader should read: all but the segments that have been replaced.
    pub(super) async fn segment_paths(&self, prefix: &Path) -> store::Result<Vec<Path>> {
        let listing = Listing::new(self.store.objects(prefix).await?);
        let current = listing.groups.into_iter().flatten().filter(|listed| listed.replaced_at.is_none());
        Ok(current.map(|listed| listed.segment.path).chain(listing.others).collect())
    }

    /// Merges a tenant's small segments. Each gateway merges only its own writer's, so no two merge the same.
    pub async fn merge(&self, tenant: &str, writer: &str, now: Timestamp) -> store::Result<()> {
        // A write that timed out can still land, after the head that it wrote has been replaced.
        self.delete_older_heads(&self.read_heads(tenant, writer).await?).await?;
        let first_day = day_of(now - LOOK_BACK);
        for day in self.days(tenant).await? {
            if day < first_day {
                continue;
            }
            let objects = self.store.objects(&Store::path(tenant, &["audit", "days", &day])).await?;
            for group in Listing::new(objects).groups {
                let is_own = group.iter().all(|listed| listed.segment.writer == writer);
                if !is_own {
                    continue;
                }
                self.delete_replaced(&group, now).await?;
                for run in runs_to_merge(&group, now) {
                    self.write_merged(run).await?;
                }
            }
        }
        Ok(())
    }

    async fn delete_replaced(&self, group: &[Listed], now: Timestamp) -> store::Result<()> {
        let due_before = (now - DELETION_DELAY).as_microsecond();
        for listed in group {
            if listed.replaced_at.is_some_and(|replaced_at| replaced_at < due_before) {
                self.store.client.delete(&listed.segment.path).await?;
            }
        }
        Ok(())
    }

    /// Joins the segments byte for byte, so that verification still finds any tampering with one of them.
    async fn write_merged(&self, run: &[Listed]) -> store::Result<()> {
        let [first, .., last] = run else { return Ok(()) };
        let paths: Vec<_> = run.iter().map(|listed| listed.segment.path.clone()).collect();
        let texts: Vec<_> = stream::iter(paths)
            .map(|path| async move { self.store.client.get(&path).await?.bytes().await })
            .buffered(8)
            .try_collect()
            .await?;
        let mut earliest = i64::MAX;
        let mut latest = 0;
        for listed in run {
            earliest = earliest.min(listed.segment.first);
            latest = latest.max(listed.segment.last);
        }
        let writer = &first.segment.writer;
        let name = Segment::name(earliest, latest, writer, first.segment.first_seq, last.segment.first_seq);
        let folder = first.segment.path.parent().unwrap_or_default();
        self.store.client.put(&folder.join(name), texts.concat().into()).await?;
        Ok(())
    }
}
