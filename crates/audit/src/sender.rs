//! Carries the records of the operator and the egress proxy to a gateway.

use std::time::Duration;

use thimble_proto::internal::{RecordRequest, storage_service_client::StorageServiceClient};
use thimble_runtime::metrics;
use tokio::{sync::mpsc, task::JoinSet};
use tonic::transport::Channel;

use super::Record;

const CAPACITY: usize = 100_000;
const BATCH: usize = 500;
/// In an upgrade the only gateway is being replaced at the same time.
const FLUSH_PATIENCE: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub struct AuditSender(mpsc::Sender<Parcel>);

enum Parcel {
    Line(String),
    Flush(tokio::sync::oneshot::Sender<()>),
}

impl AuditSender {
    pub fn start(mut gateway: StorageServiceClient<Channel>, tasks: &mut JoinSet<()>) -> Self {
        let (sender, mut queue) = mpsc::channel(CAPACITY);
        tasks.spawn(async move {
            let mut parcels = Vec::new();
            while queue.recv_many(&mut parcels, BATCH).await > 0 {
                let (mut records, mut waiting) = (Vec::new(), Vec::new());
                parcels.drain(..).for_each(|parcel| match parcel {
                    Parcel::Line(line) => records.push(line),
                    Parcel::Flush(done) => waiting.push(done),
                });
                while !records.is_empty()
                    && let Err(status) = gateway.record(RecordRequest { records: records.clone() }).await
                {
                    tracing::warn!(error = status.message(), "cannot deliver audit records");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                drop(waiting);
                if queue.len() < BATCH {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        });
        Self(sender)
    }

    pub fn send(&self, record: Record) {
        if self.0.try_send(Parcel::Line(record.into_line())).is_err() {
            metrics::AUDIT_DROPPED.with_label_values(&["gateway"]).inc();
        }
    }

    /// New work must stop while there is still room to record the end of what is under way.
    pub fn is_backed_up(&self) -> bool {
        self.0.capacity() < CAPACITY / 2
    }

    /// Returns once all that was sent before has been delivered, or no gateway has taken it for too long.
    pub async fn flush(&self) {
        let (done, delivered) = tokio::sync::oneshot::channel();
        let flushed = async { (self.0.send(Parcel::Flush(done)).await, delivered.await) };
        if tokio::time::timeout(FLUSH_PATIENCE, flushed).await.is_err() {
            tracing::error!("audit records were lost, as no gateway took them");
        }
    }
}
