//! Streams of requests and replies: between services and gRPC, and for blocking code.

use std::io::{self, BufWriter, Read, Write};

use bytes::{Buf, Bytes};
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use tokio::{runtime::Handle, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;

use crate::{Reason, Refusal, Replies, Result, transport::CHUNK};

/// The reply of a gRPC call that streams.
pub type GrpcReplies<T> = BoxStream<'static, tonic::Result<T>>;

/// A service's replies, as gRPC sends them.
pub fn to_grpc<T: 'static>(replies: Replies<T>) -> GrpcReplies<T> {
    replies.map_err(tonic::Status::from).boxed()
}

/// A gRPC call's requests, as a service takes them.
pub fn from_grpc<T>(requests: tonic::Streaming<T>) -> impl Stream<Item = Result<T>> + Send + Unpin {
    requests.map_err(Refusal::from)
}

pub async fn first<T>(requests: &mut (impl Stream<Item = Result<T>> + Unpin)) -> Result<T> {
    requests.try_next().await?.ok_or_else(|| Reason::InvalidArgument.because("The stream ended before it began."))
}

/// A piece of an upload, and whether it is the last.
pub type Piece = (Bytes, bool);

/// Reads the pieces of an upload. A stream that ends before its last piece is an error, never the end of the data.
pub struct Upload<'a, T> {
    requests: &'a mut Requests<T>,
    piece_of: fn(&T) -> Piece,
    piece: Piece,
}

pub type Requests<T> = dyn Stream<Item = Result<T>> + Unpin;

impl<'a, T> Upload<'a, T> {
    pub fn new(first: &T, requests: &'a mut Requests<T>, piece_of: fn(&T) -> Piece) -> Self {
        Self { requests, piece_of, piece: piece_of(first) }
    }
}

impl<T> Read for Upload<'_, T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.0.is_empty() && !self.piece.1 {
            let request = Handle::current().block_on(self.requests.next()).and_then(Result::ok);
            let cut = || io::Error::new(io::ErrorKind::ConnectionAborted, "the stream ended without `done`");
            self.piece = (self.piece_of)(&request.ok_or_else(cut)?);
        }
        let length = buffer.len().min(self.piece.0.len());
        self.piece.0.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

/// Large buffers begin at a page. On AMD's Zen, glibc before 2.40 copies slowly between places that are almost aligned.
const STAGGER: usize = 2048;

struct Sender<T>(mpsc::Sender<Result<T>>, fn(Bytes) -> T);

impl<T> Write for Sender<T> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let data = &data[..data.len().min(CHUNK)];
        let piece = Bytes::from([&[0; STAGGER], data].concat()).slice(STAGGER..);
        self.0.blocking_send(Ok(self.1(piece))).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Streams what `produce` writes, and then the last message or the error that it returns.
pub fn download<T: Send + 'static>(
    message: fn(Bytes) -> T,
    produce: impl FnOnce(&mut dyn Write) -> Result<Option<T>> + Send + 'static,
) -> Replies<T> {
    let (sender, replies) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let mut writer = BufWriter::with_capacity(CHUNK, Sender(sender.clone(), message));
        let outcome = produce(&mut writer);
        drop(writer);
        if let Some(last) = outcome.transpose() {
            let _ = sender.blocking_send(last);
        }
    });
    ReceiverStream::new(replies).boxed()
}
