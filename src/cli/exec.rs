//! `exec` and `shell`.

use std::io::{IsTerminal, Read, Write};

use futures::{Stream, StreamExt, TryStreamExt};
use rustix::termios::{self, OptionalActions, Termios};
use thimble_policy::Span;
use thimble_proto::v1::{
    Control, ExecRequest, ExecResponse, InteractRequest, ProcessEvent, TerminalSize, control::Action,
    interact_request::Message, process_event::Event,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    FAILED, Output, Remote, TIMED_OUT,
    connection::{Options, request},
    output::{self, remark},
    policy::explain,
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
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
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

pub fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("give NAME=VALUE")
}

impl Command {
    pub fn wire(self, remote: &Remote) -> anyhow::Result<ExecRequest> {
        let mut stdin = Vec::new();
        if self.stdin {
            std::io::stdin().read_to_end(&mut stdin)?;
        }
        Ok(request!(
            remote,
            ExecRequest {
                thread: self.thread,
                options: Some(self.options.wire()),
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
        let (request, mut api) = (self.command.wire(remote)?, remote.client.exec());
        if self.check {
            let checked = api.check(request).await?.into_inner();
            let word = |verdict: thimble_proto::v1::Verdict| {
                verdict.as_str_name().trim_start_matches("VERDICT_").to_lowercase()
            };
            let parts = checked.parts.iter().map(|part| [word(part.verdict()), part.rule.clone(), part.text.clone()]);
            return remote
                .output
                .message(&checked, |_| explain(&word(checked.verdict()), &checked.reason, parts))
                .map(|()| 0);
        }
        if request.open_stdin {
            return interact(remote, request).await;
        }
        match remote.output {
            Output::Json => finish(api.exec(request).await?.get_ref(), remote.output),
            Output::Text => show_events(api.exec_stream(request).await?.into_inner(), remote.output).await,
        }
    }
}

impl Shell {
    pub async fn run(self, remote: &Remote) -> anyhow::Result<u8> {
        let argv = if self.argv.is_empty() { vec!["bash".into()] } else { self.argv };
        let request = request!(
            remote,
            ExecRequest {
                thread: self.thread,
                options: Some(self.options.wire()),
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

/// Gives the terminal its settings back when it is dropped.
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

async fn interact(remote: &Remote, request: ExecRequest) -> anyhow::Result<u8> {
    let (has_terminal, (sender, messages)) = (request.terminal.is_some(), mpsc::channel(4));
    let control = |action| InteractRequest { message: Some(Message::Control(Control { action: Some(action) })) };
    sender.send(InteractRequest { message: Some(Message::Start(request)) }).await?;
    let events = remote.client.exec().interact(ReceiverStream::new(messages)).await?.into_inner();
    let raw = (has_terminal && std::io::stdin().is_terminal()).then(RawMode::enter).transpose()?;
    let mut resizes = signal(SignalKind::window_change())?;
    tokio::spawn(async move {
        let mut input =
            tokio_util::io::ReaderStream::with_capacity(tokio::io::stdin(), thimble_proto::transport::CHUNK);
        loop {
            let action = tokio::select! {
                data = input.next() => if let Some(Ok(data)) = data { Action::Stdin(data) } else { break },
                _ = resizes.recv(), if has_terminal => Action::Resize(terminal_size()),
            };
            if sender.send(control(action)).await.is_err() {
                break;
            }
        }
    });
    let result = copy_events(events, remote.output).await;
    drop(raw);
    finish(&result?, remote.output)
}

pub async fn show_events(
    events: impl Stream<Item = tonic::Result<ProcessEvent>> + Unpin,
    output: Output,
) -> anyhow::Result<u8> {
    finish(&copy_events(events, output).await?, output)
}

async fn copy_events(
    mut events: impl Stream<Item = tonic::Result<ProcessEvent>> + Unpin,
    format: Output,
) -> anyhow::Result<ExecResponse> {
    while let Some(event) = events.try_next().await? {
        match &event.event {
            Some(Event::Result(result)) => return Ok(result.clone()),
            _ if format == Output::Json => format.message(&event, |_| String::new())?,
            Some(Event::Stdout(part)) => output::write(&part.data)?,
            Some(Event::Stderr(part)) => std::io::stderr().write_all(&part.data)?,
            Some(Event::Started(_)) | None => {}
        }
    }
    anyhow::bail!("the stream ended with no result")
}

/// Prints a result, and returns the code to exit with.
pub fn finish(result: &ExecResponse, format: Output) -> anyhow::Result<u8> {
    if format == Output::Json {
        format.message(result, |_| String::new())?;
    } else {
        output::write(&result.stdout)?;
        std::io::stderr().write_all(&result.stderr)?;
        for text in result.remarks() {
            remark(&text);
        }
        for change in result.changes.iter().flat_map(|changes| &changes.files) {
            remark(&format!(
                "{} {}",
                change.kind().as_str_name().trim_start_matches("CHANGE_KIND_").to_lowercase(),
                change.path
            ));
        }
    }
    Ok(if result.timed_out { TIMED_OUT } else { result.exit_code.try_into().unwrap_or(FAILED) })
}
