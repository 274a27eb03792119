//! `process` and `tools`.

use thimble_proto::v1::{self, control::Action};

use super::{
    Remote,
    connection::{Options, request},
    exec::{Command, finish, show_events},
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
    let (mut api, output) = (remote.client.exec(), remote.output);
    let control = async |thread: &str, id: &str, action| {
        let control = Some(v1::Control { action: Some(action) });
        remote
            .client
            .exec()
            .control_process(request!(
                remote,
                ControlProcessRequest { thread: thread.into(), process_id: id.into(), control }
            ))
            .await
            .map(drop)
    };
    match verb {
        Verb::Start(command) => output
            .message(api.start_process(command.wire(remote)?).await?.get_ref(), |process| {
                thimble_model::text::visible(&process.id)
            })?,
        Verb::List { thread } => {
            let state = |process: &v1::Process| {
                if process.running { "running".into() } else { format!("exit {}", process.exit_code) }
            };
            let row = |process: &v1::Process| {
                [process.id.clone(), time(process.started_at), state(process), process.command.clone()]
            };
            output.message(api.list_processes(remote.session(thread)).await?.get_ref(), |all| {
                table(["ID", "STARTED", "STATE", "COMMAND"], all.processes.iter().map(row))
            })?;
        }
        Verb::Attach { thread, id, stdout_offset, stderr_offset } => {
            let events = api
                .attach_process(request!(
                    remote,
                    AttachProcessRequest { thread, process_id: id, stdout_offset, stderr_offset }
                ))
                .await?;
            return show_events(events.into_inner(), output).await;
        }
        Verb::Wait { thread, id } => {
            return finish(
                api.wait_process(request!(remote, WaitProcessRequest { thread, process_id: id })).await?.get_ref(),
                output,
            );
        }
        Verb::Signal { thread, id, number } => control(&thread, &id, Action::Signal(number)).await?,
        Verb::Cancel { thread, id } => control(&thread, &id, Action::Cancel(true)).await?,
        Verb::Write { thread, id, close } => {
            let mut input =
                tokio_util::io::ReaderStream::with_capacity(tokio::io::stdin(), thimble_proto::transport::CHUNK);
            while let Some(data) = futures::TryStreamExt::try_next(&mut input).await? {
                control(&thread, &id, Action::Stdin(data)).await?;
            }
            if close {
                control(&thread, &id, Action::CloseStdin(true)).await?;
            }
        }
    }
    Ok(0)
}

pub async fn run_tool(verb: ToolVerb, remote: &Remote) -> anyhow::Result<u8> {
    let mut api = remote.client.exec();
    match verb {
        ToolVerb::List { thread } => {
            let row = |tool: &v1::Tool| [tool.name.clone(), tool.description.clone(), tool.parameters_json.clone()];
            remote
                .output
                .message(api.list_tools(remote.session(thread)).await?.get_ref(), |all| {
                    table(["NAME", "DESCRIPTION", "PARAMETERS"], all.tools.iter().map(row))
                })
                .map(|()| 0)
        }
        ToolVerb::Call { thread, name, arguments, options } => {
            let request = request!(
                remote,
                CallToolRequest { thread, name, arguments_json: arguments, options: Some(options.wire()) }
            );
            finish(api.call_tool(request).await?.get_ref(), remote.output)
        }
    }
}
