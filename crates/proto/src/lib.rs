//! The messages and services of `proto/`, and what every part needs to speak them.

mod address;
mod codec;
pub mod pod;
mod refusal;
mod remarks;
mod socket;
pub mod streams;
pub mod transport;

pub use address::{Address, Addressed};
pub use generated::{internal::v1 as internal, v1};
pub use refusal::{Reason, Refusal};
pub use socket::Socket;

/// The response header in which a file call gives each of its notices, in UTF-8.
pub const NOTICE_HEADER: &str = "thimble-notice-bin";

/// For reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

#[allow(clippy::all, clippy::pedantic)]
mod generated {
    pub mod v1 {
        tonic::include_proto!("thimble.v1");
    }
    pub mod internal {
        pub mod v1 {
            tonic::include_proto!("thimble.internal.v1");
        }
    }
}

/// The outcome of a service's call.
pub type Result<T, E = Refusal> = std::result::Result<T, E>;

/// The reply of a service's call that streams.
pub type Replies<T> = futures::stream::BoxStream<'static, Result<T>>;
