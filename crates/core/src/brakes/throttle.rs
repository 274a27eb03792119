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
        if let Some(rate) = rate {
            self.pass(rate, who)?;
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_counts_the_slots_that_are_held_and_watches_have_their_own() {
        let mut throttle = Throttle::default();
        let first = throttle.occupy(2, "It").unwrap();
        let _second = throttle.occupy(2, "It").unwrap();
        assert_eq!(throttle.occupy(2, "It").err().map(|refusal| refusal.reason), Some(Reason::TooManyAtOnce));
        assert!(throttle.occupy_watch(1).is_ok());
        drop(first);
        assert!(throttle.occupy(2, "It").is_ok());
    }

    #[test]
    fn a_periods_calls_may_come_at_once_and_a_changed_rate_starts_afresh() {
        let hourly = |calls: u32| Rate { calls: calls.try_into().unwrap(), per: thimble_policy::Span::from_secs(3600) };
        let mut throttle = Throttle::default();
        let passed = [2, 2, 2, 3].map(|calls| throttle.pass(hourly(calls), "It").is_ok());
        assert_eq!(passed, [true, true, false, true]);
    }
}
