//! The records of the audit trail, which every part writes. `thimble-store` keeps and reads them.

mod record;
pub mod redact;
mod sender;

pub use self::{
    record::{Kind, NO_TENANT, Record},
    sender::AuditSender,
};
