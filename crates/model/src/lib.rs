//! What Thimble's parts and its CLI talk about: the custom resources, names, and what a session is entitled to.
//!
//! Nothing here does any I/O.

pub mod entitlements;
pub mod install;
pub mod lenient;
pub mod names;
pub mod resources;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod text;
