//! Measures the session's use of memory and disk, and builds the rules that bound where its commands may write.

mod confinement;
pub mod disk;
pub mod memory;
pub mod procfs;

pub use self::{confinement::Confinement, disk::Disk, memory::Memory};
