//! The file API as its callers see it, in temporary directories. One binary, so that it links once.

#![allow(clippy::unwrap_used, clippy::default_trait_access)]

mod archive;
mod chunked;
mod confinement;
mod content;
mod evidence;
mod patch;
mod sandbox;
mod search;
mod tree;
