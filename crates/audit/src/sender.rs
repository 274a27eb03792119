//! Carries the records of the operator and the egress proxy to a gateway.

use std::time::Duration;

use thimble_runtime::{link::RecordSink, metrics};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
};

use super::Record;

const CAPACITY: usize = 100_000;
const BATCH: usize = 500;
/// Long enough for an upgrade, in which the only gateway may be restarting while this part shuts down.
const FLUSH_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub struct AuditSender(mpsc::Sender<Message>);

enum Message {
    Line(String),
    /// The sender is dropped once every line before it has been delivered.
    Flush(oneshot::Sender<()>),
}

impl AuditSender {
    pub fn start(gateway: RecordSink, tasks: &mut JoinSet<()>) -> Self {
        let (sender, queue) = mpsc::channel(CAPACITY);
        tasks.spawn(deliver(queue, gateway));
        Self(sender)
    }

    pub fn send(&self, record: Record) {
        if self.0.try_send(Message::Line(record.into_line())).is_err() {
            metrics::AUDIT_DROPPED.with_label_values(&["gateway"]).inc();
        }
    }

    /// Whether new work must be refused, so that the queue keeps room for the records of work that is under way.
    pub fn is_backed_up(&self) -> bool {
        self.0.capacity() < CAPACITY / 2
    }

    /// Returns once all that was sent before has been delivered, or no gateway has taken it for too long.
    pub async fn flush(&self) {
        let (done, delivered) = oneshot::channel();
        let flushed = async {
            let _ = self.0.send(Message::Flush(done)).await;
            let _ = delivered.await;
        };
        if tokio::time::timeout(FLUSH_TIMEOUT, flushed).await.is_err() {
            tracing::error!("audit records were lost, as no gateway took them");
        }
    }
}

/// Sends the queued records in batches, and repeats each batch until a gateway takes it.
async fn deliver(mut queue: mpsc::Receiver<Message>, mut gateway: RecordSink) {
    let mut messages = Vec::new();
    while queue.recv_many(&mut messages, BATCH).await > 0 {
        let mut records = Vec::new();
        let mut flushes = Vec::new();
        for message in messages.drain(..) {
            match message {
                Message::Line(line) => records.push(line),
                Message::Flush(done) => flushes.push(done),
            }
        }
        if !records.is_empty() {
            while let Err(error) = gateway.deliver(records.clone()).await {
                tracing::warn!(error, "cannot deliver audit records");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
        drop(flushes);
        // Lets a batch gather, unless a full one is already waiting.
        if queue.len() < BATCH {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
