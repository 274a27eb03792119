//! Reaching files while other processes rearrange them.
//!
//! A [`Dir`] is an open directory that knows its real path, and acts only on single names, never following a link. A
//! [`Scope`] follows a path from one `Dir` to the next, reading links itself, and yields a [`ResolvedPath`] once the
//! guard has allowed its real location. A link that is swapped in afterwards makes the operation fail or is replaced by
//! it, but is never followed.

mod dir;
mod meta;
mod scope;
mod staged;
mod sys;
mod walk;

pub(crate) use self::{
    dir::{ConfineError, Dir, set_modified},
    meta::{Identity, Kind, Meta, Stamp},
    scope::{FinalLink, ResolvedPath, Scope},
    staged::{FileMode, IfExists, StagedFile, TempEntry, is_all_zeros},
    walk::{Entry, Walk},
};
