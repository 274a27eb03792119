//! `exec` and `shell`.

use std::io::{IsTerminal, Read, Write};

use futures::{Stream, StreamExt, TryStreamExt};
use rustix::termios::{self, OptionalActions, Termios};
use thimble_policy::Span;
use thimble_proto::v1::{
    Control, ExecRequest, ExecResponse, InteractRequest, ProcessEvent, TerminalSize, Verdict, control::Action,
    interact_request::Message, process_event::Event,
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    Output, Remote,
    connection::{Options, request},
    errors::{FAILED, TIMED_OUT},
    output::{self, print_notice},
    policy::{JudgedPart, explain},
};

/// What to run, and how.
#[derive(clap::Args)]
pub struct Command {
    thread: String,
    /// A command in bash syntax
    #[arg(short, long, conflicts_with = "argv", required_unless_present = "argv", allow_hyphen_values = true)]
    command: Option<String>,
    /// A program and its arguments
    #[arg(last = true)]
    argv: Vec<String>,
    #[arg(long)]
    cwd: Option<String>,
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    /// Makes the call safe to repeat
    #[arg(long)]
    request_id: Option<String>,
    /// Report what the command changed
    #[arg(long)]
    changes: bool,
    /// Read all of stdin first, and send it with the command
    #[arg(long, conflicts_with = "interactive")]
    stdin: bool,
    /// Keep the command's stdin open; the policy must permit it
    #[arg(short, long)]
    interactive: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Exec {
    #[command(flatten)]
    command: Command,
    /// Only say what the session's policy would decide
    #[arg(long)]
    check: bool,
}

#[derive(clap::Args)]
pub struct Shell {
    thread: String,
    /// Default: bash
    #[arg(last = true)]
    argv: Vec<String>,
    #[command(flatten)]
    options: Options,
}

pub fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("give NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

impl Command {
    /// With `--stdin`, this first reads stdin to its end.
    pub fn into_request(self, remote: &Remote) -> anyhow::Result<ExecRequest> {
        let mut stdin = Vec::new();
        if self.stdin {
            std::io::stdin().read_to_end(&mut stdin)?;
        }
        Ok(request!(
            remote,
            ExecRequest {
                thread: self.thread,
                options: Some(self.options.to_proto()),
                command: self.command.unwrap_or_default(),
                argv: self.argv,
                cwd: self.cwd.unwrap_or_default(),
                env: self.env.into_iter().collect(),
                stdin: stdin.into(),
                timeout_seconds: self.timeout.map_or(0.0, |timeout| timeout.get().as_secs_f64()),
                request_id: self.request_id.unwrap_or_default(),
                report_changes: self.changes,
                open_stdin: self.interactive
            }
        ))
    }
}

impl Exec {
    pub async fn run(self, remote: &Remote) -> anyhow::Result<u8> {
        let request = self.command.into_request(remote)?;
        let mut api = remote.client.exec();
        if self.check {
            let checked = api.check(request).await?.into_inner();
            let parts = checked.parts.iter().map(|part| JudgedPart {
                verdict: verdict_name(part.verdict()),
                rule: part.rule.clone(),
                text: part.text.clone(),
            });
            remote.output.message(&checked, |_| explain(&verdict_name(checked.verdict()), &checked.reason, parts))?;
            return Ok(0);
        }
        if request.open_stdin {
            return interact(remote, request).await;
        }
        match remote.output {
            Output::Json => {
                let result = api.exec(request).await?;
                print_result(result.get_ref(), remote.output)
            }
            Output::Text => {
                let events = api.exec_stream(request).await?.into_inner();
                show_events(events, remote.output).await
            }
        }
    }
}

fn verdict_name(verdict: Verdict) -> String {
    verdict.as_str_name().trim_start_matches("VERDICT_").to_lowercase()
}

impl Shell {
    pub async fn run(self, remote: &Remote) -> anyhow::Result<u8> {
        let argv = if self.argv.is_empty() { vec!["bash".into()] } else { self.argv };
        let request = request!(
            remote,
            ExecRequest {
                thread: self.thread,
                options: Some(self.options.to_proto()),
                argv,
                terminal: Some(terminal_size())
            }
        );
        interact(remote, request).await
    }
}

fn terminal_size() -> TerminalSize {
    termios::tcgetwinsize(std::io::stdout())
        .map(|size| TerminalSize { rows: size.ws_row.into(), columns: size.ws_col.into() })
        .unwrap_or_default()
}

/// Keeps the terminal in raw mode, and restores its earlier settings when it is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> std::io::Result<Self> {
        let before = termios::tcgetattr(std::io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Runs a command with our stdin connected to its own.
async fn interact(remote: &Remote, request: ExecRequest) -> anyhow::Result<u8> {
    let has_terminal = request.terminal.is_some();
    let (sender, messages) = mpsc::channel(4);
    sender.send(InteractRequest { message: Some(Message::Start(request)) }).await?;
    let events = remote.client.exec().interact(ReceiverStream::new(messages)).await?.into_inner();
    let raw_mode = if has_terminal && std::io::stdin().is_terminal() { Some(RawMode::enter()?) } else { None };
    let resizes = signal(SignalKind::window_change())?;
    tokio::spawn(send_input(sender, resizes, has_terminal));
    let result = print_until_result(events, remote.output).await;
    drop(raw_mode);
    print_result(&result?, remote.output)
}

/// Sends stdin, and the terminal's size when it changes, until stdin or the call ends.
async fn send_input(sender: mpsc::Sender<InteractRequest>, mut resizes: Signal, has_terminal: bool) {
    let mut input = tokio_util::io::ReaderStream::with_capacity(tokio::io::stdin(), thimble_proto::transport::CHUNK);
    loop {
        let action = tokio::select! {
            data = input.next() => match data {
                Some(Ok(data)) => Action::Stdin(data),
                Some(Err(_)) | None => return,
            },
            _ = resizes.recv(), if has_terminal => Action::Resize(terminal_size()),
        };
        let message = Message::Control(Control { action: Some(action) });
        if sender.send(InteractRequest { message: Some(message) }).await.is_err() {
            return;
        }
    }
}

/// Prints a process's output as it comes and then its result, and returns the code to exit with.
pub async fn show_events(
    events: impl Stream<Item = tonic::Result<ProcessEvent>> + Unpin,
    output: Output,
) -> anyhow::Result<u8> {
    let result = print_until_result(events, output).await?;
    print_result(&result, output)
}

async fn print_until_result(
    mut events: impl Stream<Item = tonic::Result<ProcessEvent>> + Unpin,
    format: Output,
) -> anyhow::Result<ExecResponse> {
    while let Some(event) = events.try_next().await? {
        match &event.event {
            Some(Event::Result(result)) => return Ok(result.clone()),
            _ if format == Output::Json => format.json_only(&event)?,
            Some(Event::Stdout(part)) => output::write(&part.data)?,
            Some(Event::Stderr(part)) => std::io::stderr().write_all(&part.data)?,
            Some(Event::Started(_)) | None => {}
        }
    }
    anyhow::bail!("the stream ended with no result")
}

/// Prints a result, and returns the code to exit with.
pub fn print_result(result: &ExecResponse, format: Output) -> anyhow::Result<u8> {
    if format == Output::Json {
        format.json_only(result)?;
    } else {
        output::write(&result.stdout)?;
        std::io::stderr().write_all(&result.stderr)?;
        for text in result.remarks() {
            print_notice(&text);
        }
        for change in result.changes.iter().flat_map(|changes| &changes.files) {
            let kind = change.kind().as_str_name().trim_start_matches("CHANGE_KIND_").to_lowercase();
            print_notice(&format!("{kind} {}", change.path));
        }
    }
    Ok(exit_code(result))
}

fn exit_code(result: &ExecResponse) -> u8 {
    if result.timed_out { TIMED_OUT } else { result.exit_code.try_into().unwrap_or(FAILED) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_is_split_at_its_first_equals_sign() {
        let cases = [("A=b", Some(("A", "b"))), ("A=b=c", Some(("A", "b=c"))), ("A=", Some(("A", ""))), ("A", None)];
        for (text, expected) in cases {
            let expected = expected.map(|(name, value)| (name.to_owned(), value.to_owned()));
            assert_eq!(parse_variable(text).ok(), expected, "{text}");
        }
    }

    #[test]
    fn the_exit_code_is_that_of_the_command_unless_it_has_none() {
        let cases = [(0, false, 0), (255, false, 255), (137, true, 124), (-1, false, 125), (256, false, 125)];
        for (code, timed_out, expected) in cases {
            let result = ExecResponse { exit_code: code, timed_out, ..Default::default() };
            assert_eq!(exit_code(&result), expected, "{code}");
        }
    }
}
