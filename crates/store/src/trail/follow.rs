//! Gives a tenant's records as they reach the store.
//!
//! Finding new segments means listing a whole day, which is expensive. So a tenant's followers share one cheap listing
//! of the heads of its chains, list segments only after a head has changed, and do so one at a time.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures::TryStreamExt;
use jiff::Timestamp;
use object_store::{ObjectMeta, path::Path};

use super::{Entry, Query, Trail, heads::heads_folder, segment::Segment};
use crate::store;

/// A follower sees records that reach the store up to this long after their time.
const MAX_LATENESS: Duration = Duration::from_hours(1);
/// How long one listing of the heads serves all followers.
const HEADS_MAX_AGE: Duration = Duration::from_millis(500);
/// The longest pause between two listings of a tenant's segments.
const MAX_PAUSE: Duration = Duration::from_mins(1);

/// What the followers of each tenant share, for as long as it has any.
pub(super) type Followed = parking_lot::Mutex<HashMap<String, Weak<Shared>>>;

#[derive(Default)]
pub(super) struct Shared {
    /// The last listing of the heads, with its time.
    heads: tokio::sync::Mutex<Option<(Instant, Arc<[ObjectMeta]>)>>,
    /// The earliest time for the next listing of segments. It is locked during a listing.
    next_listing: tokio::sync::Mutex<Option<Instant>>,
}

pub struct Follower {
    trail: Trail,
    query: Query,
    shared: Arc<Shared>,
    /// The heads as they were before this follower last listed segments.
    heads: Option<Arc<[ObjectMeta]>>,
    seen: HashSet<Path>,
    unread: VecDeque<Segment>,
    /// What `query.since` moves to once `unread` is empty.
    next_since: Option<Timestamp>,
}

impl Trail {
    pub fn follow(&self, query: Query) -> Follower {
        let mut followed = self.followed.lock();
        followed.retain(|_, shared| shared.strong_count() > 0);
        let shared = followed.get(&query.tenant).and_then(Weak::upgrade).unwrap_or_default();
        followed.insert(query.tenant.clone(), Arc::downgrade(&shared));
        Follower {
            trail: self.clone(),
            query,
            shared,
            heads: None,
            seen: HashSet::new(),
            unread: VecDeque::new(),
            next_since: None,
        }
    }
}

impl Follower {
    /// Looks for segments that have come since the last look.
    pub async fn poll(&mut self) -> store::Result<()> {
        let heads = self.current_heads().await?;
        if self.heads.as_ref() == Some(&heads) {
            return Ok(());
        }
        let mut next_listing = self.shared.next_listing.lock().await;
        if let Some(not_before) = *next_listing {
            tokio::time::sleep_until(not_before.into()).await;
        }
        let began = Instant::now();
        let next_since = Timestamp::now() - MAX_LATENESS;
        let mut segments: Vec<_> = self.trail.segments(&self.query).await?.try_collect().await?;
        // The pause grows with the cost of the listing, so that a busy tenant's followers cannot keep the store busy.
        let pause = (began.elapsed() * 4).min(MAX_PAUSE);
        *next_listing = Some(Instant::now() + pause);
        drop(next_listing);

        segments.retain(|segment| self.seen.insert(segment.path.clone()));
        self.unread.extend(segments);
        self.heads = Some(heads);
        self.next_since = Some(next_since);
        Ok(())
    }

    /// The records of the next segment that a look has found. Across segments they are not strictly in order.
    pub async fn read(&mut self) -> store::Result<Option<Vec<Entry>>> {
        if let Some(segment) = self.unread.pop_front() {
            let records = self.trail.read(segment, &self.query).await?;
            return Ok(Some(records.entries));
        }
        if let Some(since) = self.next_since.take() {
            self.query.since = self.query.since.max(Some(since));
            // A segment that ends before `since` will not be listed again, and so need not be remembered.
            let may_be_listed = |segment: Segment| segment.last >= since.as_microsecond();
            self.seen.retain(|path| Segment::parse(path.clone()).is_none_or(may_be_listed));
        }
        Ok(None)
    }

    async fn current_heads(&self) -> store::Result<Arc<[ObjectMeta]>> {
        let mut cached = self.shared.heads.lock().await;
        if let Some((listed_at, heads)) = cached.as_ref()
            && listed_at.elapsed() < HEADS_MAX_AGE
        {
            return Ok(heads.clone());
        }
        let mut heads = self.trail.store.objects(&heads_folder(&self.query.tenant)).await?;
        heads.sort_by(|a, b| a.location.cmp(&b.location));
        let heads: Arc<[ObjectMeta]> = heads.into();
        *cached = Some((Instant::now(), heads.clone()));
        Ok(heads)
    }
}
