//! Gives a tenant's records as they reach the store.
//!
//! Finding new segments means listing the day, which is dear. So a tenant's followers share one cheap look at the heads
//! of its chains, list only after a head has moved, and take turns at it.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures::TryStreamExt;
use jiff::Timestamp;
use object_store::{ObjectMeta, path::Path};

use super::{Entry, Query, Trail, segment::Segment};
use crate::store::{self, Store};

/// A follower sees records that reach the store up to this long after their time.
const LATENESS: Duration = Duration::from_hours(1);
/// How long one look at the heads serves all followers.
const HEADS_MAX_AGE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_mins(1);

/// By tenant, while it has followers.
pub(super) type Followed = parking_lot::Mutex<HashMap<String, Weak<Shared>>>;

#[derive(Default)]
pub(super) struct Shared {
    heads: tokio::sync::Mutex<Option<(Instant, Arc<[ObjectMeta]>)>>,
    /// Held during a listing. It has the time before which the next may not begin.
    listing: tokio::sync::Mutex<Option<Instant>>,
}

pub struct Follower {
    trail: Trail,
    query: Query,
    shared: Arc<Shared>,
    /// As they were before the last listing.
    heads: Option<Arc<[ObjectMeta]>>,
    seen: HashSet<Path>,
    unread: VecDeque<Segment>,
    /// What `since` moves to once those are read.
    horizon: Option<Timestamp>,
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
            horizon: None,
        }
    }
}

impl Follower {
    /// Looks for segments that have come since the last look.
    pub async fn look(&mut self) -> store::Result<()> {
        let heads = self.current_heads().await?;
        if self.heads.as_ref() == Some(&heads) {
            return Ok(());
        }
        let mut turn = self.shared.listing.lock().await;
        if let Some(not_before) = *turn {
            tokio::time::sleep_until(not_before.into()).await;
        }
        let began = Instant::now();
        let horizon = Timestamp::now() - LATENESS;
        let mut segments: Vec<_> = self.trail.segments(&self.query).await?.try_collect().await?;
        // A busy tenant's followers must not keep the store busy too.
        *turn = Some(Instant::now() + (began.elapsed() * 4).min(MAX_PAUSE));
        drop(turn);

        segments.retain(|segment| self.seen.insert(segment.path.clone()));
        self.unread.extend(segments);
        self.heads = Some(heads);
        self.horizon = Some(horizon);
        Ok(())
    }

    /// The records of the next segment that a look has found. Across segments they are not strictly in order.
    pub async fn read(&mut self) -> store::Result<Option<Vec<Entry>>> {
        if let Some(segment) = self.unread.pop_front() {
            return Ok(Some(self.trail.read(segment, &self.query).await?.1));
        }
        if let Some(horizon) = self.horizon.take() {
            self.query.since = self.query.since.max(Some(horizon));
            // What lies wholly before `since` will not be listed again.
            self.seen.retain(|path| Segment::at(path.clone()).is_none_or(|it| it.last >= horizon.as_microsecond()));
        }
        Ok(None)
    }

    async fn current_heads(&self) -> store::Result<Arc<[ObjectMeta]>> {
        let mut last = self.shared.heads.lock().await;
        if let Some((_, heads)) = last.as_ref().filter(|(at, _)| at.elapsed() < HEADS_MAX_AGE) {
            return Ok(heads.clone());
        }
        let mut heads = self.trail.store.objects(&Store::path(&self.query.tenant, &["audit", "heads"])).await?;
        heads.sort_by(|a, b| a.location.cmp(&b.location));
        Ok(last.insert((Instant::now(), heads.into())).1.clone())
    }
}
