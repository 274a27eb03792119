//! A summary of what an agent did in one thread, made from that thread's records.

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
    /// How many commands, uploads of directories, restores and undos may have changed files that are not listed.
    unrecorded_changes: usize,
    /// How many entries the lists above leave out for lack of room.
    left_out: usize,
    /// The index in `commands` of each call's command, by which a result finds it.
    #[serde(skip)]
    command_of_call: HashMap<String, usize>,
    /// By pod, the calls that have ended and whose changes that pod's next checkpoint will name.
    #[serde(skip)]
    awaiting_checkpoint: HashMap<String, Vec<Unrecorded>>,
}

enum Unrecorded {
    /// By its index in `commands`.
    Command(usize),
    Other,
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
    /// Whether its result or a checkpoint named every file that it changed.
    has_all_changes: bool,
}

/// The text on one short line that is safe for a terminal.
fn short(text: &str) -> String {
    clip(&visible(text), 200)
}

/// What kind of failure a result reports, if any.
fn failure_kind(result: &Record) -> Option<String> {
    if !result.stopped_by.is_empty() {
        return Some(result.stopped_by.clone());
    }
    match result.exit_code {
        None => Some(result.error.to_lowercase()),
        Some(0) => None,
        Some(127) => Some("not found".into()),
        Some(_) if result.signal != 0 => Some("signal".into()),
        Some(_) => Some("exit code".into()),
    }
}

/// Cuts a list to its latest entries, and returns how many it removed.
fn keep_latest<T>(list: &mut Vec<T>) -> usize {
    let excess = list.len().saturating_sub(MAX_LISTED);
    list.drain(..excess);
    excess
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
                self.blocked_hosts.insert(short(&record.host));
            }
            Kind::Approval => {
                let parts = [record.event.clone(), short(&record.decider()), short(&record.rules())];
                let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
                self.approvals.push(format!("{}: {command}", parts.join(" ")));
            }
            Kind::Lifecycle if matches!(&*record.event, "restore" | "undo") => {
                self.await_checkpoint(record, Unrecorded::Other)
            }
            Kind::Lifecycle if record.event == "checkpoint" => self.add_checkpoint(record),
            _ if record.verdict == Some(Verdict::Deny) => {
                let rule = if record.rule.is_empty() { "no rule allows it" } else { &record.rule };
                self.denials.push(format!("{command} ({rule})"));
            }
            Kind::Command | Kind::Tool => self.add_command(record, command),
            Kind::Result => self.add_result(record),
            _ => {}
        }
    }

    fn add_command(&mut self, record: &Record, command: String) {
        let was_refused = !record.error.is_empty();
        let is_repeated_call = self.command_of_call.contains_key(&record.call);
        if was_refused || is_repeated_call {
            return;
        }
        if self.still_failing.contains(&command) {
            self.retries += 1;
        }
        self.command_of_call.insert(record.call.clone(), self.command_count);
        self.command_count += 1;
        self.commands.push(Command {
            time: format!("{:.0}", record.timestamp()),
            command,
            agent: record.agent.clone(),
            intent: short(&record.intent),
            exit_code: None,
            failure: None,
            has_all_changes: false,
        });
    }

    fn add_result(&mut self, record: &Record) {
        self.files_changed.extend(record.changed_files.iter().map(|path| short(path)));
        let Some(&index) = self.command_of_call.get(&record.call) else {
            // It is the result of a file operation.
            if record.event == "done" && !record.changes_complete {
                self.await_checkpoint(record, Unrecorded::Other);
            }
            return;
        };
        self.await_checkpoint(record, Unrecorded::Command(index));
        let command = &mut self.commands[index];
        command.has_all_changes |= record.changes_complete;
        // The first result with an exit code counts.
        if command.exit_code.is_some() {
            return;
        }
        command.exit_code = record.exit_code;
        command.failure = failure_kind(record);
        if command.failure.is_some() {
            self.still_failing.insert(command.command.clone());
        } else {
            self.still_failing.remove(&command.command);
        }
    }

    fn await_checkpoint(&mut self, record: &Record, call: Unrecorded) {
        self.unrecorded_changes += usize::from(matches!(call, Unrecorded::Other));
        self.awaiting_checkpoint.entry(record.pod.clone()).or_default().push(call);
    }

    /// Its time is when its scan began, so it has all that the calls before it changed.
    fn add_checkpoint(&mut self, record: &Record) {
        self.files_changed.extend(record.changed_files.iter().map(|path| short(path)));
        let awaiting = self.awaiting_checkpoint.remove(&record.pod).unwrap_or_default();
        for call in awaiting.into_iter().filter(|_| record.changes_complete) {
            match call {
                Unrecorded::Command(index) => self.commands[index].has_all_changes = true,
                Unrecorded::Other => self.unrecorded_changes -= 1,
            }
        }
    }

    /// Adds up the totals and cuts the lists, once every record has been added.
    #[must_use]
    pub fn finish(mut self) -> Self {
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

impl Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exit = self.exit_code.map_or("no result".into(), |code| format!("exit {code}"));
        let agent = if self.agent.is_empty() { String::new() } else { format!("[{}] ", self.agent) };
        let intent = if self.intent.is_empty() { String::new() } else { format!("  # {}", self.intent) };
        write!(f, "{}  {exit:<9} {agent}{}{intent}", self.time, self.command)
    }
}

fn section(f: &mut fmt::Formatter<'_>, title: &str, lines: impl IntoIterator<Item = impl Display>) -> fmt::Result {
    let mut lines = lines.into_iter().peekable();
    if lines.peek().is_none() {
        return writeln!(f, "\n{title}: none");
    }
    writeln!(f, "\n{title}:")?;
    lines.try_for_each(|line| writeln!(f, "  {line}"))
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Thread {}: {} commands, {} of them retries after a failure.",
            visible(&self.thread),
            self.command_count,
            self.retries
        )?;
        section(f, "Commands", &self.commands)?;
        section(f, "Failures", self.failures_by_kind.iter().map(|(kind, count)| format!("{kind}: {count}")))?;
        section(f, "Still failing at the end", &self.still_failing)?;
        section(f, "Denied", &self.denials)?;
        section(f, "Approvals", &self.approvals)?;
        section(f, "Blocked hosts", &self.blocked_hosts)?;
        let unrecorded = (self.unrecorded_changes > 0).then(|| {
            format!(
                "(not recorded in full for {} of the calls, which no checkpoint has followed)",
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
