//! The objects that hold records, and how small ones are merged, as a busy thread makes one every second.
//!
//! A merged segment stands for all of its folder's and writer's segments within its range. Readers skip those, and a
//! later round deletes them, so neither a crash nor a reader that is under way sees a record twice or not at all.

use std::{collections::HashMap, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::{ObjectMeta, ObjectStoreExt, path::Path};

use super::{Trail, shipping::day_of};
use crate::store::{self, Store};

/// Older than any that a follower still looks for.
const MIN_AGE: Duration = Duration::from_hours(2);
/// How long a merged segment must have been there before its parts go.
const HANDOVER: Duration = Duration::from_mins(30);
const LOOK_BACK: Duration = Duration::from_hours(3 * 24);
const MAX_MERGED: u64 = 1 << 20;

/// What a segment's name says.
pub(super) struct Segment {
    pub path: Path,
    /// The times of its records, in microseconds.
    pub first: i64,
    pub last: i64,
    writer: String,
    /// The first sequence numbers of its first and last parts, which are equal unless it is merged.
    parts: (u64, u64),
}

impl Segment {
    pub fn name((first, last): (i64, i64), writer: &str, parts: (u64, u64)) -> String {
        format!("{first}-{last}-{writer}-{}-{}.jsonl", parts.0, parts.1)
    }

    pub fn at(path: Path) -> Option<Self> {
        let [first, last, writer, from, to] =
            path.filename()?.strip_suffix(".jsonl")?.split('-').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (writer, parts) = (writer.to_owned(), (from.parse().ok()?, to.parse().ok()?));
        Some(Self { first: first.parse().ok()?, last: last.parse().ok()?, writer, parts, path })
    }

    fn is_merged(&self) -> bool {
        self.parts.0 < self.parts.1
    }
}

struct Listed {
    segment: Segment,
    object: ObjectMeta,
    /// When the merged segment that stands for it was written, in microseconds.
    merged_at: Option<i64>,
}

/// The segments of each folder and writer in order, and the objects that are no segments.
fn arrange(objects: Vec<ObjectMeta>) -> (Vec<Vec<Listed>>, Vec<Path>) {
    let (mut groups, mut strays) = (HashMap::<_, Vec<_>>::new(), Vec::new());
    for object in objects {
        match Segment::at(object.location.clone()) {
            Some(segment) => groups.entry((segment.path.parent(), segment.writer.clone())).or_default().push(Listed {
                segment,
                object,
                merged_at: None,
            }),
            None => strays.push(object.location),
        }
    }
    for group in groups.values_mut() {
        group.sort_by_key(|listed| (listed.segment.parts.0, !listed.segment.is_merged()));
        let mut cover = None;
        for listed in group {
            if listed.segment.is_merged() {
                cover = Some((listed.segment.parts.1, listed.object.last_modified.timestamp_micros()));
            } else {
                listed.merged_at = cover.filter(|(end, _)| listed.segment.parts.0 <= *end).map(|(_, time)| time);
            }
        }
    }
    (groups.into_values().collect(), strays)
}

impl Trail {
    /// The objects that a reader should read.
    pub(super) async fn segment_paths(&self, prefix: &Path) -> store::Result<Vec<Path>> {
        let (groups, strays) = arrange(self.store.objects(prefix).await?);
        Ok(groups
            .into_iter()
            .flatten()
            .filter(|listed| listed.merged_at.is_none())
            .map(|listed| listed.segment.path)
            .chain(strays)
            .collect())
    }

    /// Each gateway merges only its own writer's segments, so no two merge the same.
    pub async fn merge(&self, tenant: &str, writer: &str, now: Timestamp) -> store::Result<()> {
        for day in self.days(tenant).await?.iter().filter(|day| **day >= day_of(now - LOOK_BACK)) {
            let (groups, _) = arrange(self.store.objects(&Store::path(tenant, &["audit", "days", day])).await?);
            for group in groups.iter().filter(|group| group.iter().all(|listed| listed.segment.writer == writer)) {
                for spent in group
                    .iter()
                    .filter(|listed| listed.merged_at.is_some_and(|at| at < (now - HANDOVER).as_microsecond()))
                {
                    self.store.client.delete(&spent.segment.path).await?;
                }
                let is_due = |listed: &Listed| {
                    !listed.segment.is_merged()
                        && listed.merged_at.is_none()
                        && listed.segment.last < (now - MIN_AGE).as_microsecond()
                };
                let mut bytes = 0;
                let runs: Vec<_> = group
                    .chunk_by(|a, b| {
                        bytes += a.object.size;
                        let joins = is_due(a) && is_due(b) && bytes + b.object.size <= MAX_MERGED;
                        bytes *= u64::from(joins);
                        joins
                    })
                    .collect();
                for run in runs {
                    self.join(run).await?;
                }
            }
        }
        Ok(())
    }

    /// Byte for byte, so that whatever was done to a part still shows.
    async fn join(&self, run: &[Listed]) -> store::Result<()> {
        let [first, .., last] = run else { return Ok(()) };
        let paths: Vec<_> = run.iter().map(|listed| listed.segment.path.clone()).collect();
        let texts: Vec<_> = stream::iter(paths)
            .map(|path| async move { self.store.client.get(&path).await?.bytes().await })
            .buffered(8)
            .try_collect()
            .await?;
        let times = run
            .iter()
            .fold((i64::MAX, 0), |(from, to), listed| (from.min(listed.segment.first), to.max(listed.segment.last)));
        let name = Segment::name(times, &first.segment.writer, (first.segment.parts.0, last.segment.parts.0));
        self.store
            .client
            .put(&first.segment.path.parent().unwrap_or_default().join(name), texts.concat().into())
            .await
            .map(drop)
    }
}
