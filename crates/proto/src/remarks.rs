//! What a command's result says beyond its output and exit code, in words.

use crate::v1::ExecResponse;

impl ExecResponse {
    /// One line for each thing that the caller should know, for people and for models.
    pub fn remarks(&self) -> Vec<String> {
        let causes = [
            (self.timed_out, "the command timed out"),
            (self.cancelled, "the command was cancelled"),
            (self.out_of_memory, "the command ran out of memory"),
            (self.out_of_disk, "the command ran out of disk"),
        ];
        let mut remarks = Vec::new();
        for (applies, cause) in causes {
            if applies {
                remarks.push(cause.to_owned());
            }
        }
        if !self.edited_command.is_empty() {
            remarks.push(format!("an approver ran this instead: {}", self.edited_command));
        }
        for blocked in &self.blocked_hosts {
            remarks.push(format!("{} was blocked: {}", blocked.host, blocked.reason));
        }
        remarks.extend_from_slice(&self.notices);
        remarks
    }
}
