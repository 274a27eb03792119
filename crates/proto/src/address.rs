//! Which sandbox a request is for.

use crate::v1::CallOptions;

#[derive(Clone, Copy)]
pub struct Address<'a> {
    /// Empty if the credential serves one tenant.
    pub tenant: &'a str,
    pub thread: &'a str,
    pub options: Option<&'a CallOptions>,
}

/// The build script implements it for every request that has a `tenant` and a `thread`.
pub trait Addressed {
    fn address(&self) -> Address<'_>;

    /// Clears the tenant, the thread and the options, which leaves only what the request asks the sandbox to do.
    fn clear_address(&mut self);
}

include!(concat!(env!("OUT_DIR"), "/addressed.rs"));
