use crate::{FileRuleSpec, PolicySpec, Verdict, documents::preset_spec, files::FilePolicy, tools::Tool};
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    #[error("cannot read the policy: {0}")]
    Unreadable(String),
    #[error("rule {rule:?}: {problem}")]
    Rule { rule: String, problem: String },
    #[error("file rule {rule:?}: {problem}")]
    FileRule { rule: String, problem: String },
    #[error("tool {tool:?}: {problem}")]
    Tool { tool: String, problem: String },
    #[error("{field}: {problem}")]
    Field { field: &'static str, problem: String },
}
#[derive(Debug)]
pub struct Policy {
    name: String,
    pub(crate) spec: PolicySpec,
    pub(crate) files: FilePolicy,
    pub(crate) tools: Vec<Tool>,
}
impl Policy {
    pub fn compile(name: &str, spec: &PolicySpec) -> Result<Self, PolicyError> {
        let files = FilePolicy::compile(spec.files.as_deref().unwrap_or(&[FileRuleSpec::implied()]))?;
        let tools = spec
            .tools
            .iter()
            .map(|t| {
                Tool::compile(t, Verdict::Deny).map_err(|problem| PolicyError::Tool { tool: t.name.clone(), problem })
            })
            .collect::<Result<_, _>>()?;
        Ok(Self { name: name.to_owned(), spec: spec.clone(), files, tools })
    }
    pub fn preset(name: &str) -> Option<Self> {
        Self::compile(name, &preset_spec(name)?).ok()
    }
    pub fn refusing(name: &str, _reason: &str) -> Self {
        Self { name: name.to_owned(), spec: PolicySpec::default(), files: FilePolicy::default(), tools: Vec::new() }
    }
    pub fn name(&self) -> &str {
        &self.name
    }
    pub fn version(&self) -> &str {
        "0"
    }
    pub fn example_count(&self) -> usize {
        0
    }
}
