//! A TCP connection that reads ahead, for TLS to run on. rustls reads 4 KiB at a time, and in a large transfer each of
//! those reads would otherwise be a system call.

use std::{
    io::{self, IoSlice},
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tonic::transport::server::{Connected, TcpConnectInfo};

const READ_AHEAD: usize = 128 << 10;

/// It has a buffer only while data keeps coming, since a gateway holds thousands of quiet connections.
pub struct Socket {
    tcp: TcpStream,
    /// Set if the last read filled the caller's buffer, which suggests that more is coming.
    read_ahead: Option<BytesMut>,
}

impl From<TcpStream> for Socket {
    fn from(tcp: TcpStream) -> Self {
        Self { tcp, read_ahead: None }
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { tcp, read_ahead } = self.get_mut();
        let Some(mut buffer) = read_ahead.take() else {
            ready!(Pin::new(tcp).poll_read(context, out))?;
            if out.remaining() == 0 {
                *read_ahead = Some(BytesMut::new());
            }
            return Poll::Ready(Ok(()));
        };
        if buffer.is_empty() {
            buffer.reserve(READ_AHEAD);
            // If there is nothing to read, this returns and so frees the buffer.
            ready!(pin!(tcp.read_buf(&mut buffer)).poll(context))?;
        }
        let length = buffer.len().min(out.remaining());
        out.put_slice(&buffer[..length]);
        buffer.advance(length);
        if out.remaining() == 0 {
            *read_ahead = Some(buffer);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write_vectored(context, data)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(context)
    }
}

impl Connected for Socket {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        self.tcp.connect_info()
    }
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncWriteExt, net::TcpListener};

    use super::*;

    #[tokio::test]
    async fn gives_every_byte_in_order_and_keeps_no_buffer_while_it_waits() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut far = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut near = Socket::from(listener.accept().await.unwrap().0);
        for (total, step) in [(1, 1), (4096, 4096), (50_000, 7), (3 * READ_AHEAD + 1, 4096), (3 * READ_AHEAD, 1 << 20)]
        {
            let sent: Vec<u8> = (0..251).cycle().take(total).collect();
            let mut received = vec![0; total];
            let receive = async {
                for piece in received.chunks_mut(step) {
                    near.read_exact(piece).await?;
                }
                Ok(())
            };
            tokio::try_join!(far.write_all(&sent), receive).unwrap();
            assert_eq!(received, sent);
            assert!(futures::poll!(pin!(near.read_u8())).is_pending());
            assert!(near.read_ahead.is_none());
        }
    }
}
