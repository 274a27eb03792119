//! Gets the spool's records to the store and to stdout, and leaves none behind when the gateway ends.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use thimble_proto::{internal::storage_service_client::StorageServiceClient, transport::Part};
use tokio::{
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};

use super::{Args, Gateway, internal_host};

/// With the time for draining, this must stay within the pod's grace period.
const LAST_CHANCE: Duration = Duration::from_secs(90);
const ATTEMPT: Duration = Duration::from_secs(10);

pub fn start(gateway: &Arc<Gateway>, tasks: &mut JoinSet<()>) -> AbortHandle {
    let (printer, shipper) = (gateway.clone(), gateway.clone());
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

impl Gateway {
    /// A spool that goes with its pod is handed to another gateway, if the store does not take it.
    pub(super) async fn empty_spool(&self, args: &Args) -> anyhow::Result<()> {
        let goes_with_pod = args.store.s3_bucket.is_some();
        self.spool.close();
        let emptied = async {
            loop {
                let shipped = timeout(ATTEMPT, self.trail.ship(&self.spool)).await.context("timed out").flatten();
                if shipped.is_ok() || !goes_with_pod {
                    return shipped;
                }
                let Err(error) = self.hand_over().await else { return Ok(()) };
                tracing::warn!(error = format!("{error:#}"), "neither the store nor a gateway takes the audit records");
                sleep(Duration::from_secs(1)).await;
            }
        };
        let outcome = timeout(LAST_CHANCE, emptied).await.context("timed out").flatten();
        self.spool.print();
        outcome.context("audit records remain in the spool")
    }

    async fn hand_over(&self) -> anyhow::Result<()> {
        // A new connection each time, as the last may have led to a gateway that is going too.
        let mut other =
            StorageServiceClient::new(self.links.dialer.part(Part::Gateway, internal_host(&self.cluster.install)));
        // Shipping goes in order, so it has got no further than the oldest file.
        let mut was_tried = true;
        while let Some((batch, _)) = self.spool.oldest().await? {
            let parcel = self.spool.parcel(&batch, std::mem::take(&mut was_tried)).await?;
            timeout(ATTEMPT, other.adopt(parcel)).await??;
            self.spool.remove(batch).await?;
        }
        Ok(())
    }
}
