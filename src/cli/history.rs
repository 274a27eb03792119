//! `history` and `undo`.

use thimble_model::text::visible;
use thimble_proto::v1::{self, ChangeKind};

use super::{Remote, connection::request, output::time};

/// `-o json` has all that the gateway lists.
const MAX_SHOWN_PATHS: usize = 12;

#[derive(clap::Args)]
pub struct History {
    thread: String,
    /// Remove every checkpoint from the store, but that of the files as they are now
    #[arg(long)]
    erase: bool,
}

#[derive(clap::Args)]
pub struct Undo {
    thread: String,
    /// Return to this checkpoint of `thimble history` instead
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    to: Option<String>,
}

impl History {
    pub async fn run(self, remote: &Remote) -> anyhow::Result<()> {
        let mut api = remote.client.snapshots();
        let thread = self.thread;
        if self.erase {
            let erased = api.erase_history(request!(remote, EraseHistoryRequest { thread })).await?;
            return remote
                .output
                .message(erased.get_ref(), |erased| format!("Erased {} checkpoints.", erased.checkpoints));
        }
        let mut request = request!(remote, ListHistoryRequest { thread });
        let mut all = v1::ListHistoryResponse::default();
        loop {
            let page = api.list_history(request.clone()).await?.into_inner();
            all.checkpoints.extend(page.checkpoints);
            if page.next_page_token.is_empty() {
                return remote.output.message(&all, |all| format_history(&all.checkpoints));
            }
            request.page_token = page.next_page_token;
        }
    }
}

impl Undo {
    pub async fn run(self, remote: &Remote) -> anyhow::Result<()> {
        let thread = self.thread;
        let to = self.to.unwrap_or_default();
        let undone = remote.client.snapshots().undo(request!(remote, UndoRequest { thread, to })).await?;
        remote.output.message(undone.get_ref(), format_undo)
    }
}

/// Each checkpoint stands below the commands and changes that led to it.
fn format_history(checkpoints: &[v1::Checkpoint]) -> String {
    let mut lines = Vec::new();
    for checkpoint in checkpoints {
        if checkpoint.follows_gap {
            lines.push("    (checkpoints have been removed here)".to_owned());
        }
        if checkpoint.earlier_commands > 0 {
            lines.push(format!("    ({} earlier commands)", checkpoint.earlier_commands));
        }
        lines.extend(command_lines(&checkpoint.commands));
        lines.extend(change_lines(checkpoint.changes.as_ref()));
        let mark = if checkpoint.overlapped { "  (a command was running: no undo point)" } else { "" };
        lines.push(format!("{}  {}{mark}", visible(&checkpoint.id), time(checkpoint.created_at)));
    }
    if lines.is_empty() { "No file has changed yet.".to_owned() } else { lines.join("\n") }
}

fn format_undo(undone: &v1::UndoResponse) -> String {
    let mut lines = vec!["Took back:".to_owned()];
    if undone.commands_incomplete {
        lines.push("    (commands that are no longer listed)".to_owned());
    }
    lines.extend(command_lines(&undone.commands));
    lines.push(format!("The files are those of {} again:", visible(&undone.checkpoint)));
    lines.extend(change_lines(undone.changes.as_ref()));
    if !undone.previous.is_empty() {
        lines.push(format!("To take this back, undo with --to {}", visible(&undone.previous)));
    }
    lines.join("\n")
}

fn command_lines(commands: &[v1::HistoryCommand]) -> impl Iterator<Item = String> {
    commands.iter().map(|command| format!("    $ {}", visible(&command.command)))
}

fn change_lines(changes: Option<&v1::ChangedPaths>) -> Vec<String> {
    let Some(changes) = changes else { return vec!["    (which files changed is not known)".to_owned()] };
    let line = |changed: &v1::changed_paths::Path| {
        let kind = match changed.kind() {
            ChangeKind::Created => "created",
            ChangeKind::Deleted => "deleted",
            ChangeKind::Modified | ChangeKind::Unspecified => "changed",
        };
        format!("    {kind} {}", visible(&changed.path))
    };
    let mut lines: Vec<_> = changes.paths.iter().take(MAX_SHOWN_PATHS).map(line).collect();
    if changes.count > MAX_SHOWN_PATHS as u64 {
        lines.push(format!("    ({} files and directories in all)", changes.count));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_stands_below_what_led_to_it_and_nothing_reaches_the_terminal_raw() {
        let changed = v1::changed_paths::Path { path: "/workspace/\x1b".into(), kind: ChangeKind::Deleted.into() };
        let checkpoint = v1::Checkpoint {
            id: "b".into(),
            commands: vec![v1::HistoryCommand { id: String::new(), command: "rm\n*".into() }],
            changes: Some(v1::ChangedPaths { paths: vec![changed], count: 1 }),
            overlapped: true,
            ..v1::Checkpoint::default()
        };
        let expected = "    $ rm\\n*\n    deleted /workspace/\\u{1b}\nb    (a command was running: no undo point)";
        assert_eq!(format_history(&[checkpoint]), expected);
    }
}
