//! Joins blocking readers and writers, such as files and tar archives, to gRPC streams.

use std::{
    io::{self, BufRead, Write},
    path::Path,
};

use anyhow::Context;
use bytes::Bytes;
use futures::{Stream, StreamExt};
use tempfile::NamedTempFile;
use thimble_proto::{Reason, streams};
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_blocking,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::{StreamReader, SyncIoBridge};

pub type Reader = Box<dyn BufRead + Send>;

/// Receives what the code that writes an upload returned.
type ProducerOutcome<T> = oneshot::Receiver<anyhow::Result<T>>;

/// Runs `produce` on a blocking thread, and streams what it writes. A last piece marked as done follows only if it
/// succeeds, so that the gateway never takes part of an upload for the whole.
pub fn produce_upload<T: Send + 'static>(
    produce: impl FnOnce(&mut dyn Write) -> anyhow::Result<T> + Send + 'static,
) -> (impl Stream<Item = streams::Piece> + Send + 'static, ProducerOutcome<T>) {
    let (sender, outcome) = oneshot::channel();
    let pieces = streams::download(
        |data| (data, false),
        move |out| {
            let produced = produce(out);
            let last = produced.is_ok().then(|| (Bytes::new(), true));
            let _ = sender.send(produced);
            Ok(last)
        },
    );
    let pieces = pieces.filter_map(|piece| std::future::ready(piece.ok()));
    (pieces, outcome)
}

/// Returns the gateway's response and what the producer returned. If a local failure broke the stream, that is the
/// error, as it says more than the gateway's report of a broken stream.
pub fn finish_upload<T, R>(
    sent: tonic::Result<tonic::Response<R>>,
    mut outcome: ProducerOutcome<T>,
) -> anyhow::Result<(R, T)> {
    let produced = outcome.try_recv();
    match sent {
        Ok(response) => {
            let value = produced??;
            Ok((response.into_inner(), value))
        }
        Err(status) => {
            let is_broken_stream = matches!(Reason::of(&status), Some(Reason::Interrupted | Reason::InvalidArgument));
            match produced {
                Ok(Err(local_error)) if is_broken_stream => Err(local_error),
                _ => Err(status.into()),
            }
        }
    }
}

/// Downloads to a temporary file beside the destination, which the caller replaces once all of it has arrived.
pub async fn download_beside<M: Default>(
    destination: &Path,
    parts: tonic::Streaming<M>,
    data_of: fn(&M) -> &Bytes,
) -> anyhow::Result<(NamedTempFile, M)> {
    let folder = destination.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let file = NamedTempFile::new_in(folder).with_context(|| format!("cannot write in {}", folder.display()))?;
    let write = move |data| {
        write_all_chunks(data, file.as_file())?;
        Ok(file)
    };
    consume_download(parts, data_of, write).await
}

/// Runs `consume` on a blocking thread, with a reader of the download's data. Returns what `consume` returned, and the
/// stream's last message.
pub async fn consume_download<M: Default, T: Send + 'static>(
    mut parts: tonic::Streaming<M>,
    data_of: fn(&M) -> &Bytes,
    consume: impl FnOnce(Reader) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<(T, M)> {
    let (sender, chunks) = mpsc::channel(4);
    let reader = SyncIoBridge::new(StreamReader::new(ReceiverStream::new(chunks)));
    let consumer = spawn_blocking(move || consume(Box::new(reader)));
    let received = send_chunks(&mut parts, data_of, sender).await;
    // The consumer is awaited even if the stream failed, so that it has cleaned up before the process exits.
    let consumed = consumer.await?;
    let last = received?;
    Ok((consumed?, last))
}

/// Sends the data of each message, and returns the last message. Dropping `sender` ends the reader's input.
async fn send_chunks<M: Default>(
    parts: &mut tonic::Streaming<M>,
    data_of: fn(&M) -> &Bytes,
    sender: mpsc::Sender<io::Result<Bytes>>,
) -> tonic::Result<M> {
    let mut last = M::default();
    while let Some(part) = parts.message().await? {
        let data = data_of(&part);
        let is_reader_gone = sender.send(Ok(data.clone())).await.is_err();
        // A message with no data, such as the summary at the end, is still wanted after the reader has finished.
        if is_reader_gone && !data.is_empty() {
            break;
        }
        last = part;
    }
    Ok(last)
}

/// Writes each chunk as it came, where `io::copy` would first copy it into a buffer of its own.
pub fn write_all_chunks(mut data: Reader, mut out: impl Write) -> anyhow::Result<()> {
    loop {
        let chunk = data.fill_buf()?;
        if chunk.is_empty() {
            break;
        }
        let length = chunk.len();
        out.write_all(chunk)?;
        data.consume(length);
    }
    out.flush()?;
    Ok(())
}

pub fn copy_to_stdout(data: Reader) -> anyhow::Result<()> {
    write_all_chunks(data, io::stdout())
}
