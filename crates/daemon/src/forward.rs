//! Joins a gRPC stream to a port of the sandbox.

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

use crate::{activity::Busy, sandbox::fault};

pub async fn forward(
    mut requests: impl Stream<Item = Result<ForwardRequest>> + Send + Unpin + 'static,
    busy: Busy,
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
    let replies = futures::stream::try_unfold((reader, busy), |(mut reader, busy)| async move {
        let mut data = BytesMut::with_capacity(64 << 10);
        let length =
            reader.read_buf(&mut data).await.map_err(|error| Reason::Interrupted.because(error.to_string()))?;
        Ok((length > 0).then(|| (ForwardResponse { data: data.freeze() }, (reader, busy))))
    });
    Ok(replies.boxed())
}
