//! Certificates and keys. The operator makes them, and each part watches its own Secret, so none needs a restart.

mod authority;
mod identity;

pub use self::{
    authority::{Authority, Pair},
    identity::{Identity, ServingCertificate},
};
