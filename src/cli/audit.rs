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
        #[arg(long, value_parser = moment)]
        since: Option<prost_types::Timestamp>,
        #[arg(long, value_parser = moment)]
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

fn moment(text: &str) -> Result<prost_types::Timestamp, jiff::Error> {
    let time = text.parse::<Span>().map_or_else(|_| text.parse(), |ago| Timestamp::now().checked_sub(ago.get()))?;
    Ok(std::time::SystemTime::from(time).into())
}

/// As JSON, a record is printed exactly as it is stored.
fn print(record: v1::AuditRecord, format: Output) -> std::io::Result<()> {
    let line = match format {
        Output::Json => escape_json(record.json),
        Output::Text => {
            let who =
                if record.agent.is_empty() { record.thread } else { format!("{} [{}]", record.thread, record.agent) };
            visible(&format!(
                "{}  {who}  {:<10} {:<5}  {}",
                time(record.time),
                record.kind,
                record.verdict,
                record.summary
            ))
        }
    };
    output::write((line + "\n").as_bytes())
}

pub async fn run(verb: Verb, remote: &Remote) -> anyhow::Result<u8> {
    let (mut api, format) = (remote.client.audit(), remote.output);
    match verb {
        Verb::List { thread, agent, verdict, kinds, since, until, follow } => {
            let [thread, agent, verdict] = [thread, agent, verdict].map(Option::unwrap_or_default);
            let mut request =
                request!(remote, ListRecordsRequest { thread, agent, verdict, kinds, since, until, page_size: 1000 });
            if follow {
                let mut records = api.follow_records(request).await?.into_inner();
                while let Some(record) = records.message().await? {
                    print(record, format)?;
                }
                return Ok(0);
            }
            loop {
                let page = api.list_records(request.clone()).await?.into_inner();
                page.records.into_iter().try_for_each(|record| print(record, format))?;
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    return Ok(0);
                }
            }
        }
        Verb::Verify => {
            let checked =
                api.verify_records(v1::VerifyRecordsRequest { tenant: remote.tenant.clone() }).await?.into_inner();
            let verdict = format!("{} records, {} problems.", checked.records, checked.problems.len());
            format.message(&checked, |checked| {
                checked.problems.iter().map(|problem| visible(problem)).chain([verdict]).collect::<Vec<_>>().join("\n")
            })?;
            Ok(u8::from(!checked.problems.is_empty()))
        }
        Verb::Report { thread } => {
            let report = api.get_report(remote.session(thread)).await?.into_inner();
            format.value(&serde_json::from_str::<serde_json::Value>(&report.json)?, || report.text).map(|()| 0)
        }
    }
}
