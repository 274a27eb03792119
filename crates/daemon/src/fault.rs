//! Failures that are the sandbox's own, and no mistake of the caller's.

use thimble_proto::{Reason, Refusal, Result};

pub fn fault(cause: impl std::fmt::Display) -> Refusal {
    Reason::SandboxFault.because(format!("The sandbox could not do this: {cause}."))
}

/// Runs `work` on a thread that may block. If it panics, the call fails with a [`fault`].
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(fault)?
}
