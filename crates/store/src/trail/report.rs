//! The evidence of one task, from its thread's records.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt::{self, Display},
};

use serde::Serialize;
use thimble_audit::{Kind, Record};
use thimble_model::text::{clip, visible};
use thimble_policy::Verdict;

/// Each list keeps its latest entries, so that the report fits one message. The counts cover everything.
const MAX_LISTED: usize = 1000;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    thread: String,
    command_count: usize,
    commands: Vec<Command>,
    failures_by_kind: BTreeMap<String, usize>,
    /// The commands whose last run failed.
    still_failing: BTreeSet<String>,
    /// How often a command was run again after it had failed.
    retries: usize,
    denials: Vec<String>,
    approvals: Vec<String>,
    blocked_hosts: BTreeSet<String>,
    files_changed: BTreeSet<String>,
    /// How many commands, uploads of directories and restores may have changed files that are not listed.
    unrecorded_changes: usize,
    /// How many entries the lists above leave out for lack of room.
    left_out: usize,
    /// The commands that await their result, by call.
    #[serde(skip)]
    running: HashMap<String, usize>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Command {
    time: String,
    command: String,
    agent: String,
    intent: String,
    exit_code: Option<i32>,
    /// What kind of failure it was.
    failure: Option<String>,
    #[serde(skip)]
    has_all_changes: bool,
}

fn short(text: &str) -> String {
    clip(&visible(text), 200)
}

impl Report {
    pub fn new(thread: &str) -> Self {
        Self { thread: thread.to_owned(), ..Self::default() }
    }

    /// Takes the records in order.
    pub fn add(&mut self, record: &Record) {
        let command = short(if record.edited_command.is_empty() { &record.command } else { &record.edited_command });
        match record.kind {
            Kind::Connection if record.verdict == Some(Verdict::Deny) => {
                self.blocked_hosts.extend([short(&record.host)])
            }
            Kind::Approval => {
                let parts = [record.event.clone(), short(&record.decider()), short(&record.rules())];
                let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
                self.approvals.push(format!("{}: {command}", parts.join(" ")));
            }
            Kind::Lifecycle if record.event == "restore" => self.unrecorded_changes += 1,
            _ if record.verdict == Some(Verdict::Deny) => {
                self.denials.push(format!(
                    "{command} ({})",
                    if record.rule.is_empty() { "no rule allows it" } else { &record.rule }
                ));
            }
            Kind::Command | Kind::Tool if record.error.is_empty() && !self.running.contains_key(&record.call) => {
                self.retries += usize::from(self.still_failing.contains(&command));
                self.running.insert(record.call.clone(), self.command_count);
                self.command_count += 1;
                let (time, agent, intent) =
                    (format!("{:.0}", record.timestamp()), record.agent.clone(), short(&record.intent));
                self.commands.push(Command {
                    time,
                    command,
                    agent,
                    intent,
                    exit_code: None,
                    failure: None,
                    has_all_changes: false,
                });
            }
            Kind::Result => self.add_result(record),
            _ => {}
        }
    }

    fn add_result(&mut self, record: &Record) {
        self.files_changed.extend(record.changed_files.iter().map(|path| short(path)));
        let Some(command) = self.running.get(&record.call).and_then(|&index| self.commands.get_mut(index)) else {
            self.unrecorded_changes += usize::from(record.event == "done" && !record.changes_complete);
            return;
        };
        command.has_all_changes |= record.changes_complete;
        if command.exit_code.is_some() {
            return;
        }
        command.exit_code = record.exit_code;
        command.failure = match record.exit_code {
            _ if !record.stopped_by.is_empty() => Some(record.stopped_by.clone()),
            None => Some(record.error.to_lowercase()),
            Some(0) => None,
            Some(127) => Some("not found".into()),
            Some(_) if record.signal != 0 => Some("signal".into()),
            Some(_) => Some("exit code".into()),
        };
        match command.failure {
            Some(_) => self.still_failing.insert(command.command.clone()),
            None => self.still_failing.remove(&command.command),
        };
    }

    pub fn finish(mut self) -> Self {
        fn keep_latest<T>(list: &mut Vec<T>) -> usize {
            list.drain(..list.len().saturating_sub(MAX_LISTED)).count()
        }
        for failure in self.commands.iter().filter_map(|command| command.failure.clone()) {
            *self.failures_by_kind.entry(failure).or_default() += 1;
        }
        self.unrecorded_changes += self.commands.iter().filter(|command| !command.has_all_changes).count();
        self.left_out =
            keep_latest(&mut self.commands) + keep_latest(&mut self.denials) + keep_latest(&mut self.approvals);
        for set in [&mut self.still_failing, &mut self.blocked_hosts, &mut self.files_changed] {
            self.left_out += set.len().saturating_sub(MAX_LISTED);
            *set = std::mem::take(set).into_iter().take(MAX_LISTED).collect();
        }
        self
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn section(
            f: &mut fmt::Formatter<'_>,
            title: &str,
            lines: impl IntoIterator<Item = impl Display>,
        ) -> fmt::Result {
            let mut lines = lines.into_iter().peekable();
            writeln!(f, "\n{title}:{}", if lines.peek().is_none() { " none" } else { "" })?;
            lines.try_for_each(|line| writeln!(f, "  {line}"))
        }
        let describe = |command: &Command| {
            let exit = command.exit_code.map_or("no result".into(), |code| format!("exit {code}"));
            let agent = if command.agent.is_empty() { String::new() } else { format!("[{}] ", command.agent) };
            let intent = if command.intent.is_empty() { String::new() } else { format!("  # {}", command.intent) };
            format!("{}  {exit:<9} {agent}{}{intent}", command.time, command.command)
        };
        writeln!(
            f,
            "Thread {}: {} commands, {} of them retries after a failure.",
            visible(&self.thread),
            self.command_count,
            self.retries
        )?;
        section(f, "Commands", self.commands.iter().map(describe))?;
        section(f, "Failures", self.failures_by_kind.iter().map(|(kind, count)| format!("{kind}: {count}")))?;
        section(f, "Still failing at the end", &self.still_failing)?;
        section(f, "Denied", &self.denials)?;
        section(f, "Approvals", &self.approvals)?;
        section(f, "Blocked hosts", &self.blocked_hosts)?;
        let unrecorded = (self.unrecorded_changes > 0).then(|| {
            format!(
                "(not recorded in full for {} of the calls; a command's are only if it reports its changes)",
                self.unrecorded_changes
            )
        });
        section(f, "Files changed", self.files_changed.iter().chain(&unrecorded))?;
        if self.left_out > 0 {
            writeln!(f, "\n{} more entries are not listed. `thimble audit list` has them all.", self.left_out)?;
        }
        Ok(())
    }
}
