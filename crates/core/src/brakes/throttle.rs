//! A rate limit and a cap on what is under way.

use std::{sync::Arc, time::Duration};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter, clock::Clock};
use thimble_policy::Rate;
use thimble_proto::{Reason, Result};

use super::refuse;

#[derive(Default)]
pub struct Throttle {
    limiter: Option<(Rate, DefaultDirectRateLimiter)>,
    under_way: Arc<()>,
    watches: Arc<()>,
}

/// Counts as under way until it is dropped.
pub struct Slot(#[expect(dead_code, reason = "its references are the count")] Arc<()>);

impl Throttle {
    /// Applies the rate and then the cap, each if there is one.
    pub fn admit(&mut self, rate: Option<Rate>, most: Option<u32>, who: &str) -> Result<Option<Slot>> {
        rate.map(|rate| self.pass(rate, who)).transpose()?;
        most.map(|most| self.occupy(most, who)).transpose()
    }

    /// A whole period's calls may come at once.
    pub fn pass(&mut self, rate: Rate, who: &str) -> Result<()> {
        self.limiter.take_if(|(known, _)| *known != rate);
        let (_, limiter) = self.limiter.get_or_insert_with(|| {
            let quota = Quota::with_period(rate.per.get() / rate.calls.get())
                .unwrap_or(Quota::per_second(std::num::NonZeroU32::MAX));
            (rate, RateLimiter::direct(quota.allow_burst(rate.calls)))
        });
        limiter.check().map_err(|until| {
            let message = format!("{who} may make {} calls per {}.", rate.calls, rate.per);
            refuse(Reason::RateLimited, &message, Some(until.wait_time_from(limiter.clock().now())))
        })
    }

    pub fn occupy(&mut self, most: u32, who: &str) -> Result<Slot> {
        take_slot(&self.under_way, most, who, "calls under way")
    }

    pub fn occupy_watch(&mut self, most: u32) -> Result<Slot> {
        take_slot(&self.watches, most, "This tenant", "watches and reads of the audit trail")
    }

    pub fn is_busy(&self) -> bool {
        Arc::strong_count(&self.under_way) > 1 || Arc::strong_count(&self.watches) > 1
    }
}

fn take_slot(taken: &Arc<()>, most: u32, who: &str, what: &str) -> Result<Slot> {
    if Arc::strong_count(taken) > most as usize {
        let message = format!("{who} may have {most} {what} at once. Wait for one to end, or cancel it.");
        return Err(refuse(Reason::TooManyAtOnce, &message, Some(Duration::from_secs(1))));
    }
    Ok(Slot(taken.clone()))
}
