//! `process` and `tools`.

use futures::TryStreamExt;
use thimble_model::text::visible;
use thimble_proto::{
    transport,
    v1::{self, control::Action},
};
use tokio_util::io::ReaderStream;

use super::{
    Remote,
    connection::{Options, request},
    exec::{Command, print_result, show_events},
    output::{table, time},
};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Start a command, and print its id
    Start(Box<Command>),
    List {
        thread: String,
    },
    /// Print a process's output as it comes, and exit with its code
    Attach {
        thread: String,
        id: String,
        #[arg(long, default_value_t)]
        stdout_offset: u64,
        #[arg(long, default_value_t)]
        stderr_offset: u64,
    },
    /// Wait for a process's result, and exit with its code
    Wait {
        thread: String,
        id: String,
    },
    /// Send a signal, by its Linux number, to a process's group
    Signal {
        thread: String,
        id: String,
        number: i32,
    },
    /// End a process and all that it started
    Cancel {
        thread: String,
        id: String,
    },
    /// Send stdin to a process that was started with --interactive
    Write {
        thread: String,
        id: String,
        /// Close the process's stdin afterwards
        #[arg(long)]
        close: bool,
    },
}

#[derive(clap::Subcommand)]
pub enum ToolVerb {
    List {
        thread: String,
    },
    Call {
        thread: String,
        name: String,
        /// A JSON object
        #[arg(default_value = "{}")]
        arguments: String,
        #[command(flatten)]
        options: Options,
    },
}

pub async fn run(verb: Verb, remote: &Remote) -> anyhow::Result<u8> {
    let mut api = remote.client.exec();
    let output = remote.output;
    match verb {
        Verb::Start(command) => {
            let request = command.into_request(remote)?;
            let process = api.start_process(request).await?;
            output.message(process.get_ref(), |process| visible(&process.id))?;
        }
        Verb::List { thread } => {
            let list = api.list_processes(remote.session(thread)).await?;
            output.message(list.get_ref(), |list| format_processes(&list.processes))?;
        }
        Verb::Attach { thread, id, stdout_offset, stderr_offset } => {
            let request =
                request!(remote, AttachProcessRequest { thread, process_id: id, stdout_offset, stderr_offset });
            let events = api.attach_process(request).await?.into_inner();
            return show_events(events, output).await;
        }
        Verb::Wait { thread, id } => {
            let request = request!(remote, WaitProcessRequest { thread, process_id: id });
            let result = api.wait_process(request).await?;
            return print_result(result.get_ref(), output);
        }
        Verb::Signal { thread, id, number } => control(remote, &thread, &id, Action::Signal(number)).await?,
        Verb::Cancel { thread, id } => control(remote, &thread, &id, Action::Cancel(true)).await?,
        Verb::Write { thread, id, close } => {
            let mut input = ReaderStream::with_capacity(tokio::io::stdin(), transport::CHUNK);
            while let Some(data) = input.try_next().await? {
                control(remote, &thread, &id, Action::Stdin(data)).await?;
            }
            if close {
                control(remote, &thread, &id, Action::CloseStdin(true)).await?;
            }
        }
    }
    Ok(0)
}

async fn control(remote: &Remote, thread: &str, id: &str, action: Action) -> tonic::Result<()> {
    let control = Some(v1::Control { action: Some(action) });
    let request = request!(remote, ControlProcessRequest { thread: thread.into(), process_id: id.into(), control });
    remote.client.exec().control_process(request).await?;
    Ok(())
}

fn format_processes(processes: &[v1::Process]) -> String {
    let row = |process: &v1::Process| {
        let state = if process.running { "running".into() } else { format!("exit {}", process.exit_code) };
        [process.id.clone(), time(process.started_at), state, process.command.clone()]
    };
    table(["ID", "STARTED", "STATE", "COMMAND"], processes.iter().map(row))
}

pub async fn run_tool(verb: ToolVerb, remote: &Remote) -> anyhow::Result<u8> {
    let mut api = remote.client.exec();
    match verb {
        ToolVerb::List { thread } => {
            let list = api.list_tools(remote.session(thread)).await?;
            remote.output.message(list.get_ref(), |list| format_tools(&list.tools))?;
            Ok(0)
        }
        ToolVerb::Call { thread, name, arguments, options } => {
            let options = Some(options.to_proto());
            let request = request!(remote, CallToolRequest { thread, name, arguments_json: arguments, options });
            let result = api.call_tool(request).await?;
            print_result(result.get_ref(), remote.output)
        }
    }
}

fn format_tools(tools: &[v1::Tool]) -> String {
    let row = |tool: &v1::Tool| [tool.name.clone(), tool.description.clone(), tool.parameters_json.clone()];
    table(["NAME", "DESCRIPTION", "PARAMETERS"], tools.iter().map(row))
}
