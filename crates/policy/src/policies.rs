use crate::{
    Command, Decision, FileRules, Limits, Operation, Policy, Request, Run, ToolError, ToolInfo, Verdict, wildcard,
};
use std::sync::Arc;
#[derive(Clone, Debug)]
pub struct Policies {
    base: Arc<Policy>,
    restrictions: Vec<Arc<Policy>>,
}
impl Policies {
    pub fn new(base: Arc<Policy>, restrictions: Vec<Arc<Policy>>) -> Self {
        Self { base, restrictions }
    }
    fn all(&self) -> impl Iterator<Item = &Arc<Policy>> {
        std::iter::once(&self.base).chain(&self.restrictions)
    }
    fn decision(&self, verdict: Verdict, normalized: String, run: Option<Run>) -> Decision {
        Decision {
            verdict,
            policy: self.base.name().to_owned(),
            rule: None,
            reason: verdict.to_string(),
            alternative: None,
            undecidable: false,
            hidden_denials: vec![],
            parts: vec![],
            files: vec![],
            paths: vec![],
            hosts: vec![],
            normalized,
            run: run.filter(|_| verdict != Verdict::Deny),
            asking: None,
        }
    }
    pub fn judge(&self, request: &Request<'_>) -> Decision {
        let (argv, run): (Vec<String>, _) = match request.command {
            Command::Argv(argv) => (argv.to_vec(), Run::Argv(argv.to_vec())),
            Command::Text(text) if text.chars().all(|c| c.is_alphanumeric() || " -_./:".contains(c)) => {
                let argv: Vec<_> = text.split_whitespace().map(str::to_owned).collect();
                (argv.clone(), Run::Argv(argv))
            }
            Command::Text(text) => (vec![], Run::Script { text: text.to_owned(), needs_bash: true }),
        };
        let fits = |pattern: &String| {
            wildcard::matches_by(
                &pattern.split(' ').collect::<Vec<_>>(),
                &argv,
                |w| *w == "...",
                |w, a| wildcard::matches(w, a),
            )
        };
        let verdict = self
            .all()
            .map(|p| {
                p.spec
                    .rules
                    .iter()
                    .filter(|r| r.patterns.iter().any(fits))
                    .map(|r| r.verdict)
                    .max()
                    .or(p.spec.default)
                    .unwrap_or(Verdict::Deny)
            })
            .max();
        self.decision(verdict.unwrap_or(Verdict::Deny), argv.join(" "), Some(run))
    }
    pub fn judge_file(&self, operation: Operation, absolute_path: &str) -> Decision {
        self.decision(self.file_rules().verdict(operation, absolute_path.as_ref()), absolute_path.to_owned(), None)
    }
    pub fn judge_port(&self, port: u16) -> Decision {
        self.decision(
            if self.all().all(|p| p.spec.permit.has_port(port)) { Verdict::Allow } else { Verdict::Deny },
            port.to_string(),
            None,
        )
    }
    pub fn file_rules(&self) -> FileRules {
        FileRules { policies: self.all().map(|p| p.files.clone()).collect() }
    }
    pub fn tools(&self) -> Vec<ToolInfo> {
        self.base.tools.iter().map(|t| t.info.clone()).collect()
    }
    pub fn call_tool(&self, name: &str, arguments: &serde_json::Value) -> Result<Decision, ToolError> {
        let tool = self
            .base
            .tools
            .iter()
            .find(|t| t.info.name == name)
            .ok_or_else(|| ToolError::Unknown { name: name.to_owned(), known: vec![] })?;
        let argv = tool.argv(arguments)?;
        Ok(self.decision(tool.info.verdict, argv.join(" "), Some(Run::Argv(argv))))
    }
    pub fn limits(&self) -> Limits {
        self.all().map(|p| p.spec.limits.resolve()).fold(self.base.spec.limits.resolve(), Limits::smallest)
    }
    pub fn version(&self) -> String {
        self.base.version().to_owned()
    }
    pub fn requires_confinement(&self) -> bool {
        self.all().any(|p| p.spec.require_confinement)
    }
}
