//! `audit`.

use jiff::Timestamp;
use thimble_model::text::{escape_json, visible};
use thimble_policy::Span;
use thimble_proto::v1;

use super::{
    Output, Remote,
    connection::request,
    output::{self, time},
};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Print records, oldest first
    List {
        #[arg(long)]
        thread: Option<String>,
        #[arg(long)]
        agent: Option<String>,
        #[arg(long, value_parser = ["allow", "ask", "deny"])]
        verdict: Option<String>,
        /// Only these kinds, such as command,result or approval
        #[arg(long = "kind", value_name = "KIND", value_delimiter = ',')]
        kinds: Vec<String>,
        /// A time such as 2027-01-02T15:00:00Z, or how long ago, such as 90m
        #[arg(long, value_parser = parse_time)]
        since: Option<prost_types::Timestamp>,
        #[arg(long, value_parser = parse_time)]
        until: Option<prost_types::Timestamp>,
        /// Go on printing new records
        #[arg(short, long, conflicts_with = "until")]
        follow: bool,
    },
    /// Name every record that was changed, removed or reordered
    Verify,
    /// Print the evidence of one thread's work
    Report { thread: String },
}

fn parse_time(text: &str) -> Result<prost_types::Timestamp, jiff::Error> {
    let time = resolve_time(text, Timestamp::now())?;
    Ok(std::time::SystemTime::from(time).into())
}

/// `text` is a time, or a duration before `now`.
fn resolve_time(text: &str, now: Timestamp) -> Result<Timestamp, jiff::Error> {
    match text.parse::<Span>() {
        Ok(ago) => now.checked_sub(ago.get()),
        Err(_) => text.parse(),
    }
}

/// As JSON, a record is printed exactly as it is stored.
fn print_record(record: v1::AuditRecord, format: Output) -> std::io::Result<()> {
    let mut line = match format {
        Output::Json => escape_json(record.json),
        Output::Text => format_record(&record),
    };
    line.push('\n');
    output::write(line.as_bytes())
}

fn format_record(record: &v1::AuditRecord) -> String {
    let v1::AuditRecord { thread, agent, kind, verdict, summary, .. } = record;
    let who = if agent.is_empty() { thread.clone() } else { format!("{thread} [{agent}]") };
    visible(&format!("{}  {who}  {kind:<10} {verdict:<5}  {summary}", time(record.time)))
}

pub async fn run(verb: Verb, remote: &Remote) -> anyhow::Result<u8> {
    let mut api = remote.client.audit();
    match verb {
        Verb::List { thread, agent, verdict, kinds, since, until, follow } => {
            let request = request!(
                remote,
                ListRecordsRequest {
                    thread: thread.unwrap_or_default(),
                    agent: agent.unwrap_or_default(),
                    verdict: verdict.unwrap_or_default(),
                    kinds,
                    since,
                    until,
                    page_size: 1000
                }
            );
            if follow {
                follow_records(remote, request).await?;
            } else {
                list_records(remote, request).await?;
            }
            Ok(0)
        }
        Verb::Verify => {
            let request = v1::VerifyRecordsRequest { tenant: remote.tenant.clone() };
            let checked = api.verify_records(request).await?.into_inner();
            remote.output.message(&checked, |checked| {
                let mut lines: Vec<_> = checked.problems.iter().map(|problem| visible(problem)).collect();
                lines.push(format!("{} records, {} problems.", checked.records, checked.problems.len()));
                lines.join("\n")
            })?;
            let has_problems = !checked.problems.is_empty();
            Ok(u8::from(has_problems))
        }
        Verb::Report { thread } => {
            let report = api.get_report(remote.session(thread)).await?.into_inner();
            let json: serde_json::Value = serde_json::from_str(&report.json)?;
            remote.output.value(&json, || report.text)?;
            Ok(0)
        }
    }
}

async fn follow_records(remote: &Remote, request: v1::ListRecordsRequest) -> anyhow::Result<()> {
    let mut records = remote.client.audit().follow_records(request).await?.into_inner();
    while let Some(record) = records.message().await? {
        print_record(record, remote.output)?;
    }
    Ok(())
}

async fn list_records(remote: &Remote, mut request: v1::ListRecordsRequest) -> anyhow::Result<()> {
    let mut api = remote.client.audit();
    loop {
        let page = api.list_records(request.clone()).await?.into_inner();
        for record in page.records {
            print_record(record, remote.output)?;
        }
        if page.next_page_token.is_empty() {
            return Ok(());
        }
        request.page_token = page.next_page_token;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_absolute_or_a_duration_ago() {
        let now = "2027-01-02T15:00:00Z".parse().unwrap();
        let cases = [
            ("90m", Some("2027-01-02T13:30:00Z")),
            ("2026-06-01T12:00:00+02:00", Some("2026-06-01T10:00:00Z")),
            ("yesterday", None),
        ];
        for (text, expected) in cases {
            let time = resolve_time(text, now).ok().map(|time| time.to_string());
            assert_eq!(time.as_deref(), expected, "{text}");
        }
    }
}
