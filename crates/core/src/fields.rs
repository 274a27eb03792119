//! Checks the fields of a request. Each refusal names its field.

use std::{fmt::Display, str::FromStr};

use thimble_model::names::Thread;
use thimble_proto::{Reason, Refusal, Result};

pub fn invalid(field: &str, problem: impl Display) -> Refusal {
    Reason::InvalidArgument.because(format!("{field}: {problem}."))
}

pub fn parse<T: FromStr<Err: Display>>(field: &str, text: &str) -> Result<T> {
    text.parse().map_err(|error| invalid(field, error))
}

pub fn parse_given<T: FromStr<Err: Display>>(field: &str, text: &str) -> Result<Option<T>> {
    (!text.is_empty()).then(|| parse(field, text)).transpose()
}

pub fn parse_all<T: FromStr<Err: Display>>(field: &str, texts: &[String]) -> Result<Vec<T>> {
    texts.iter().enumerate().map(|(index, text)| parse(&format!("{field}[{index}]"), text)).collect()
}

pub fn at_most(field: &str, size: usize, limit: usize, unit: &str) -> Result<()> {
    if size <= limit {
        Ok(())
    } else {
        Err(Reason::TooLarge.because(format!("{field}: must be at most {limit} {unit}.")))
    }
}

pub fn parse_thread(thread: &str) -> Result<Thread> {
    thread.parse().map_err(|error| Reason::InvalidArgument.because(format!("thread: {error}.")))
}
