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
    output::remark,
};
use crate::client::Client;

#[derive(clap::Args)]
pub struct Forward {
    thread: String,
    /// A local port of 0 takes any that is free
    #[arg(value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: (u16, u16),
    #[command(flatten)]
    options: Options,
}

fn ports(text: &str) -> Result<(u16, u16), std::num::ParseIntError> {
    let (local, port) = text.split_once(':').unwrap_or((text, text));
    Ok((local.parse()?, port.parse()?))
}

impl Forward {
    pub async fn run(self, remote: &Remote) -> anyhow::Result<()> {
        let (local, port) = self.ports;
        remote.client.sessions().keep_alive(remote.session(self.thread.clone())).await?;
        let listener =
            TcpListener::bind(("127.0.0.1", local)).await.with_context(|| format!("cannot listen on port {local}"))?;
        let address = listener.local_addr()?;
        remote
            .output
            .value(&serde_json::json!({"address": address}), || format!("Forwarding {address} to port {port}."))?;
        let first = request!(
            remote,
            ForwardRequest { thread: self.thread, port: port.into(), options: Some(self.options.wire()) }
        );
        loop {
            let work = carry(remote.client.clone(), first.clone(), transport::accept(&listener).await);
            tokio::spawn(async move { work.await.inspect_err(|status| remark(status.message())) });
        }
    }
}

async fn carry(client: Client, first: ForwardRequest, tcp: TcpStream) -> tonic::Result<()> {
    let (reader, mut writer) = tcp.into_split();
    let data =
        tokio_stream::StreamExt::map_while(tokio_util::io::ReaderStream::with_capacity(reader, 64 << 10), Result::ok);
    let requests = futures::stream::iter([first]).chain(data.map(|data| ForwardRequest { data, ..Default::default() }));
    let mut replies = client.exec().forward(requests).await?.into_inner();
    while let Some(reply) = replies.try_next().await?
        && writer.write_all(&reply.data).await.is_ok()
    {}
    Ok(())
}
