//! The messages and services of `proto/`.

/// The public API.
#[allow(clippy::all, clippy::pedantic)]
pub mod v1 {
    tonic::include_proto!("thimble.v1");
}
