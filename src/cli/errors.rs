//! How a failure is printed, and the code that the process then exits with.

use std::io;

use thimble_model::text;
use thimble_proto::Reason;
use tonic_types::StatusExt;

use super::output::{Output, json_line};

// What a verb that runs a command exits with when the command has no code of its own.
pub const TIMED_OUT: u8 = 124;
pub const FAILED: u8 = 125;
const DENIED: u8 = 126;

/// A verb that runs a command exits with the command's code, so its own failures take codes that commands seldom use.
pub fn exit_code(reason: Option<Reason>, runs_a_command: bool) -> u8 {
    if !runs_a_command {
        return 1;
    }
    match reason {
        Some(Reason::PolicyDenied | Reason::ApprovalRequired | Reason::ApprovalRejected | Reason::OutOfScope) => DENIED,
        _ => FAILED,
    }
}

/// Prints the error to stderr, and returns the gateway's reason for it if it has one.
pub fn report(error: &anyhow::Error, output: Output) -> Option<Reason> {
    // The reader of our output has stopped, as `head` does, which needs no message.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return None;
    }
    eprintln!("{}", describe(error, output));
    error.downcast_ref::<tonic::Status>().and_then(Reason::of)
}

fn describe(error: &anyhow::Error, output: Output) -> String {
    let status = error.downcast_ref::<tonic::Status>();
    let reason = status.and_then(Reason::of).map(Reason::as_str);
    let message = match status {
        Some(status) => status.message().to_owned(),
        None => text::with_causes(&**error),
    };
    if output == Output::Json {
        let metadata = status.and_then(StatusExt::get_details_error_info).map(|info| info.metadata);
        let json = serde_json::json!({"error": {"reason": reason, "message": message, "metadata": metadata}});
        return json_line(&json);
    }
    // The gateway's message may quote a sandbox, so it is kept to one line.
    let line_break = if status.is_some() { "\\n" } else { "\n" };
    let lines: Vec<_> = message.split('\n').map(text::visible).collect();
    let message = lines.join(line_break);
    match reason {
        Some(reason) => format!("thimble: {reason}: {message}"),
        None => format!("thimble: {message}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_verbs_that_run_a_command_tell_a_refusal_from_a_failure() {
        let cases = [
            (Some(Reason::PolicyDenied), true, 126),
            (Some(Reason::ApprovalRequired), true, 126),
            (Some(Reason::ApprovalRejected), true, 126),
            (Some(Reason::OutOfScope), true, 126),
            (Some(Reason::InvalidArgument), true, 125),
            (None, true, 125),
            (Some(Reason::PolicyDenied), false, 1),
            (None, false, 1),
        ];
        for (reason, runs_a_command, expected) in cases {
            assert_eq!(exit_code(reason, runs_a_command), expected, "{reason:?}");
        }
    }

    #[test]
    fn a_message_from_the_gateway_stays_on_one_line() {
        let cases = [
            (anyhow::Error::from(tonic::Status::unknown("a\nb\x1b")), r"thimble: a\nb\u{1b}"),
            (anyhow::anyhow!("a\nb"), "thimble: a\nb"),
            (anyhow::anyhow!("cause").context("failed"), "thimble: failed: cause"),
        ];
        for (error, expected) in cases {
            assert_eq!(describe(&error, Output::Text), expected);
        }
    }
}
