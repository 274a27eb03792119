//! Flags commands that took far more than those before them under the same rule.

use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;

pub const MEASURES: [&str; 4] = ["duration", "cpu", "memory", "output"];
const WINDOW: usize = 100;
/// With fewer, the deviation says little.
const MIN_SAMPLES: usize = 20;
/// Among near-identical commands, three deviations are a few microseconds or bytes, which nobody wants to hear of.
const NOISE: [f64; 4] = [0.1, 0.1, 8e6, 4096.0];
const MAX_RULES: usize = 5000;

#[derive(Default)]
pub struct Anomalies(Mutex<HashMap<(String, String), VecDeque<[f64; 4]>>>);

impl Anomalies {
    /// Each tenant has its own history, so that none learns of another's work.
    pub fn observe(&self, tenant: &str, rule: &str, sample: [f64; 4]) -> Vec<&'static str> {
        let mut histories = self.0.lock();
        if histories.len() >= MAX_RULES {
            histories.retain(|_, _| rand::random());
        }
        let history = histories.entry((tenant.to_owned(), rule.to_owned())).or_default();
        let count = f64::from(u32::try_from(history.len()).unwrap_or(u32::MAX));
        let is_unusual = |&index: &usize| {
            let mean = history.iter().map(|past| past[index]).sum::<f64>() / count;
            let variance = history.iter().map(|past| (past[index] - mean).powi(2)).sum::<f64>() / count;
            sample[index] - mean > (3.0 * variance.sqrt()).max(NOISE[index])
        };
        let flagged = (0..MEASURES.len())
            .filter(|_| history.len() >= MIN_SAMPLES)
            .filter(is_unusual)
            .map(|index| MEASURES[index])
            .collect();
        if history.len() == WINDOW {
            history.pop_front();
        }
        history.push_back(sample);
        flagged
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_only_what_lies_three_deviations_above_the_same_rule() {
        let after_history = |rule, duration| {
            let anomalies = Anomalies::default();
            for past in [9.0, 11.0].repeat(50) {
                anomalies.observe("t", "test", [past, 1.0, 1e6, 10.0]);
            }
            anomalies.observe("t", rule, [duration, 1.0, 1e6, 11.0])
        };
        assert_eq!(after_history("test", 13.1), ["duration"]);
        assert!(
            [after_history("test", 12.9), after_history("test", 0.0), after_history("build", 99.0)].concat().is_empty()
        );
    }
}
