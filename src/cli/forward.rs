//! `forward`.

use anyhow::Context;
use futures::{StreamExt, TryStreamExt};
use thimble_proto::{transport, v1::ForwardRequest};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
};

use super::{
    Remote,
    connection::{Options, request},
    output::print_notice,
};
use crate::client::Client;

const READ_SIZE: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Forward {
    thread: String,
    /// A local port of 0 takes any that is free
    #[arg(value_name = "[LOCAL:]PORT", value_parser = parse_ports)]
    ports: Ports,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Ports {
    local: u16,
    sandbox: u16,
}

fn parse_ports(text: &str) -> Result<Ports, std::num::ParseIntError> {
    let (local, sandbox) = text.split_once(':').unwrap_or((text, text));
    Ok(Ports { local: local.parse()?, sandbox: sandbox.parse()? })
}

impl Forward {
    pub async fn run(self, remote: &Remote) -> anyhow::Result<()> {
        let Ports { local, sandbox: port } = self.ports;
        // Fails before anything listens if there is no such session.
        remote.client.sessions().keep_alive(remote.session(self.thread.clone())).await?;
        let listener =
            TcpListener::bind(("127.0.0.1", local)).await.with_context(|| format!("cannot listen on port {local}"))?;
        let address = listener.local_addr()?;
        let json = serde_json::json!({"address": address});
        remote.output.value(&json, || format!("Forwarding {address} to port {port}."))?;
        let first = request!(
            remote,
            ForwardRequest { thread: self.thread, port: port.into(), options: Some(self.options.to_proto()) }
        );
        loop {
            let tcp = transport::accept(&listener).await;
            let forwarding = forward_connection(remote.client.clone(), first.clone(), tcp);
            tokio::spawn(async move {
                if let Err(status) = forwarding.await {
                    print_notice(status.message());
                }
            });
        }
    }
}

/// Each connection is one call. Its first message names the port, and the rest carry data.
async fn forward_connection(client: Client, first: ForwardRequest, tcp: TcpStream) -> tonic::Result<()> {
    let (reader, mut writer) = tcp.into_split();
    let reads = tokio_util::io::ReaderStream::with_capacity(reader, READ_SIZE);
    let chunks = tokio_stream::StreamExt::map_while(reads, Result::ok);
    let rest = chunks.map(|data| ForwardRequest { data, ..Default::default() });
    let requests = futures::stream::iter([first]).chain(rest);
    let mut replies = client.exec().forward(requests).await?.into_inner();
    while let Some(reply) = replies.try_next().await? {
        if writer.write_all(&reply.data).await.is_err() {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_local_port_defaults_to_that_of_the_sandbox() {
        let cases = [
            ("3000", Some(Ports { local: 3000, sandbox: 3000 })),
            ("0:80", Some(Ports { local: 0, sandbox: 80 })),
            (":80", None),
            ("1:2:3", None),
            ("65536", None),
        ];
        for (text, expected) in cases {
            assert_eq!(parse_ports(text).ok(), expected, "{text}");
        }
    }
}
