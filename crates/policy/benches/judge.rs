//! How long a decision takes for everyday commands, with 1,000 rules on top of the `coding` preset.

use std::{error::Error, hint::black_box, sync::Arc, time::Instant};

use serde_json::json;
use thimble_policy::{Command, Policies, Policy, Request};

#[path = "../tests/engine/routine.rs"]
mod routine;

const RULES: usize = 1_000;
const ROUNDS: usize = 200;
/// A fifth of the rules are about programs that the commands use, so that they have to be looked at.
const COMMON: [&str; 10] = ["git", "npm", "cargo", "go", "python", "pytest", "make", "grep", "cat", "mvn"];

fn main() -> Result<(), Box<dyn Error>> {
    let rule = |number: usize| {
        let program = if number.is_multiple_of(5) {
            COMMON[number / 5 % COMMON.len()].to_owned()
        } else {
            format!("tool{number}")
        };
        let verdict = ["allow", "ask", "deny"][number % 3];
        json!({"name": format!("rule-{number}"), "verdict": verdict, "match": [format!("{program} task{number} ...")]})
    };
    let spec = json!({"extends": "coding", "rules": (0..RULES).map(rule).collect::<Vec<_>>()});
    let policy = Policy::compile("bench", &serde_json::from_value(spec)?)?;
    let policies = Policies::new(Arc::new(policy), Vec::new());

    let commands = routine::commands();
    let mut times = Vec::with_capacity(ROUNDS * commands.len());
    for command in commands.iter().cycle().take(times.capacity()) {
        let start = Instant::now();
        black_box(policies.judge(&Request::new(Command::Text(black_box(command)))));
        times.push(start.elapsed());
    }
    times.sort();
    let percentile = |percent: usize| times[(times.len() - 1) * percent / 100];
    println!("{} commands, {RULES} more rules, {} decisions", commands.len(), times.len());
    println!("p50 {:.1?}  p90 {:.1?}  p99 {:.1?}", percentile(50), percentile(90), percentile(99));
    Ok(())
}
