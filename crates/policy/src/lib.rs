//! Decides what an agent may ask for.
