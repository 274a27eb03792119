//! The engine, through its public API. One binary, so that it is linked once.
#![allow(clippy::unwrap_used, clippy::panic)]

mod bounds;
mod cases;
mod decisions;
mod differential;
mod files;
mod generator;
mod properties;
mod routine;
mod specs;
mod support;
mod tools;
