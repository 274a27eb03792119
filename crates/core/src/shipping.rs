//! Gets the spool's records to the store and to stdout, and leaves none behind when the gateway ends.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use thimble_proto::{internal::storage_service_client::StorageServiceClient, transport::Part};
use thimble_runtime::link::PartDialer;
use thimble_store::trail::{Spool, Trail};
use tokio::{
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};

/// With the time for draining, this must stay within the pod's grace period.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(90);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a store that does not answer delays the gateway's start.
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

/// Keeps a gateway with wrong settings from starting, so that an upgrade to them fails while the old pods still serve.
///
/// It does start if the store is only away, or if it has records from before a restart, which would go with its pod.
pub async fn check_store(settings: &thimble_store::Settings, spool: &Spool) -> anyhow::Result<()> {
    let Err(failure) = thimble_store::check(settings, CHECK_TIMEOUT).await else { return Ok(()) };
    if failure.is_misconfigured && spool.oldest().await?.is_none() {
        // `thimble doctor` looks for these words.
        anyhow::bail!("the store's settings are wrong: {}", failure.message);
    }
    tracing::error!(error = failure.message, "the store failed its check; audit records wait in the spool if need be");
    Ok(())
}

#[derive(Clone)]
pub struct Shipper {
    pub spool: Arc<Spool>,
    pub trail: Trail,
    pub dialer: PartDialer,
    /// Resolves to every gateway that is ready.
    pub gateway_host: String,
    /// The spool is on the pod's own disk, and not on a volume that the next pod gets.
    pub goes_with_pod: bool,
}

impl Shipper {
    pub fn start(&self, tasks: &mut JoinSet<()>) -> AbortHandle {
        let printer = self.clone();
        let shipper = self.clone();
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(Duration::from_millis(100));
                printer.spool.print();
                printer.spool.update_gauges();
            }
        });
        tasks.spawn(async move {
            loop {
                sleep(Duration::from_secs(1)).await;
                if let Err(error) = shipper.trail.ship(&shipper.spool).await {
                    tracing::warn!(error = format!("{error:#}"), "cannot ship audit records");
                }
            }
        })
    }

    /// Ships what is in the spool now, and says whether that was done in time.
    pub async fn flush(&self, max_wait: Duration) -> bool {
        let shipper = self.clone();
        // A task of its own, so that no caller can cancel it halfway.
        let shipping = tokio::spawn(async move { shipper.trail.ship(&shipper.spool).await });
        matches!(timeout(max_wait, shipping).await, Ok(Ok(Ok(()))))
    }

    /// A spool that goes with its pod is handed to another gateway, if the store does not take it.
    pub async fn empty_spool(&self) -> anyhow::Result<()> {
        self.spool.close();
        let emptied = async {
            loop {
                let shipped =
                    timeout(ATTEMPT_TIMEOUT, self.trail.ship(&self.spool)).await.context("timed out").flatten();
                if shipped.is_ok() || !self.goes_with_pod {
                    return shipped;
                }
                let Err(error) = self.hand_over().await else { return Ok(()) };
                tracing::warn!(error = format!("{error:#}"), "neither the store nor a gateway takes the audit records");
                sleep(Duration::from_secs(1)).await;
            }
        };
        let outcome = timeout(SHUTDOWN_TIMEOUT, emptied).await.context("timed out").flatten();
        self.spool.print();
        outcome.context("audit records remain in the spool")
    }

    async fn hand_over(&self) -> anyhow::Result<()> {
        // A new connection each time, as the last may have led to a gateway that is going too.
        let mut other = StorageServiceClient::new(self.dialer.part(Part::Gateway, self.gateway_host.clone()));
        // Shipping goes in order, so it has got no further than the oldest file.
        let mut was_tried = true;
        while let Some((batch, _)) = self.spool.oldest().await? {
            let parcel = self.spool.pack_for_adoption(&batch, std::mem::take(&mut was_tried)).await?;
            timeout(ATTEMPT_TIMEOUT, other.adopt(parcel)).await??;
            self.spool.remove(batch).await?;
        }
        Ok(())
    }
}
