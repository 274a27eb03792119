//! Lets blocking code read and write gRPC streams.

use std::io::{self, BufWriter, Read, Write};

use bytes::{Buf, Bytes};
use futures::{Stream, StreamExt};
use tokio::{runtime::Handle, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::{Reason, Replies, transport::CHUNK};

pub async fn first<T>(requests: &mut Streaming<T>) -> tonic::Result<T> {
    requests.message().await?.ok_or_else(|| Reason::InvalidArgument.because("The stream ended before it began."))
}

/// A piece of an upload, and whether it is the last.
pub type Piece = (Bytes, bool);

/// Reads the pieces of an upload. A stream that ends before its last piece is an error, never the end of the data.
pub struct Upload<'a, T> {
    requests: &'a mut Requests<T>,
    piece_of: fn(&T) -> Piece,
    piece: Piece,
}

pub type Requests<T> = dyn Stream<Item = tonic::Result<T>> + Unpin;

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

struct Sender<T>(mpsc::Sender<tonic::Result<T>>, fn(Bytes) -> T);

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
    produce: impl FnOnce(&mut dyn Write) -> tonic::Result<Option<T>> + Send + 'static,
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
