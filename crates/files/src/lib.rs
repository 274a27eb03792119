//! File operations confined by a policy.
