//! Port forwarding: joins a caller's streams of requests and replies to a TCP port of the sandbox.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::BytesMut;
use futures::{Stream, StreamExt};
use thimble_proto::{
    Reason, Replies, Result, streams,
    v1::{ForwardRequest, ForwardResponse},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{activity::WorkGuard, fault::fault};

pub async fn forward(
    mut requests: impl Stream<Item = Result<ForwardRequest>> + Send + Unpin + 'static,
    work_guard: WorkGuard,
) -> Result<Replies<ForwardResponse>> {
    let first = streams::first(&mut requests).await?;
    let port = u16::try_from(first.port).map_err(fault)?;
    let loopback = [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), SocketAddr::from((Ipv6Addr::LOCALHOST, port))];
    let tcp = TcpStream::connect(&loopback[..]).await.map_err(|_| {
        Reason::PortClosed.because(format!("Nothing listens on port {port} of the sandbox. Start the server first."))
    })?;
    tcp.set_nodelay(true).map_err(fault)?;
    let (reader, mut writer) = tcp.into_split();
    tokio::spawn(async move {
        let mut data = first.data;
        while writer.write_all(&data).await.is_ok()
            && let Some(Ok(request)) = requests.next().await
        {
            data = request.data;
        }
    });
    // The stream owns `work_guard`, so the sandbox is not idle while the connection is open.
    let replies = futures::stream::try_unfold((reader, work_guard), |(mut reader, work_guard)| async move {
        let mut data = BytesMut::with_capacity(64 << 10);
        let interrupted = |error: std::io::Error| Reason::Interrupted.because(error.to_string());
        let length = reader.read_buf(&mut data).await.map_err(interrupted)?;
        if length == 0 {
            return Ok(None);
        }
        let reply = ForwardResponse { data: data.freeze() };
        Ok(Some((reply, (reader, work_guard))))
    });
    Ok(replies.boxed())
}
