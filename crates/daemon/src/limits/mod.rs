//! Measures the session's use of memory and disk, and builds the rules that bound where its commands may write.

mod confinement;
pub mod disk;
pub mod gvisor_memory;
pub mod memory;
pub mod open_files;
pub mod procfs;

pub use self::{confinement::Confinement, disk::Disk, memory::Memory};
