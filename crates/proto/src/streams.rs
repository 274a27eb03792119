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

/// The first request of a stream, which must have one.
pub async fn first<T>(requests: &mut (impl Stream<Item = Result<T>> + Unpin)) -> Result<T> {
    requests.try_next().await?.ok_or_else(|| Reason::InvalidArgument.because("The stream ended before it began."))
}

/// A piece of an upload, and whether it is the last.
pub type Piece = (Bytes, bool);

/// Reads the pieces of an upload. A stream that ends before its last piece is an error, never the end of the data.
pub struct Upload<'a, T> {
    requests: &'a mut Requests<T>,
    piece_of: fn(&T) -> Piece,
    /// What has not been read yet of the current piece.
    unread: Bytes,
    is_last_piece: bool,
}

pub type Requests<T> = dyn Stream<Item = Result<T>> + Unpin;

impl<'a, T> Upload<'a, T> {
    pub fn new(first: &T, requests: &'a mut Requests<T>, piece_of: fn(&T) -> Piece) -> Self {
        let (unread, is_last_piece) = piece_of(first);
        Self { requests, piece_of, unread, is_last_piece }
    }
}

impl<T> Read for Upload<'_, T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() && !self.is_last_piece {
            let Some(Ok(request)) = Handle::current().block_on(self.requests.next()) else {
                return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "the stream ended without `done`"));
            };
            (self.unread, self.is_last_piece) = (self.piece_of)(&request);
        }
        let length = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

/// How far into its allocation each piece begins. Large buffers all begin near the start of a page, and on AMD's Zen,
/// glibc before 2.40 copies slowly between addresses that have almost the same offset in their pages.
const PIECE_OFFSET: usize = 2048;

/// Sends what is written to it as messages of at most [`CHUNK`] bytes.
struct MessageWriter<T> {
    sender: mpsc::Sender<Result<T>>,
    to_message: fn(Bytes) -> T,
}

impl<T> Write for MessageWriter<T> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let data = &data[..data.len().min(CHUNK)];
        let padded = [&[0; PIECE_OFFSET], data].concat();
        let piece = Bytes::from(padded).slice(PIECE_OFFSET..);
        let message = (self.to_message)(piece);
        self.sender.blocking_send(Ok(message)).map_err(|_| io::ErrorKind::BrokenPipe)?;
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
        let messages = MessageWriter { sender: sender.clone(), to_message: message };
        let mut writer = BufWriter::with_capacity(CHUNK, messages);
        let outcome = produce(&mut writer);
        // Dropping flushes it, so the last message comes after all the data.
        drop(writer);
        if let Some(last) = outcome.transpose() {
            let _ = sender.blocking_send(last);
        }
    });
    ReceiverStream::new(replies).boxed()
}
