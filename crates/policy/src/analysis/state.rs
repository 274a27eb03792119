//! What is known about a shell at one point of a script. Cloning it is cheap.

use std::{collections::BTreeMap, rc::Rc};

use crate::{arg::Arg, paths::Directories, syntax::Command};

/// The variable that holds the positional parameters.
pub const POSITIONAL: &str = "@";

#[derive(Clone, Debug)]
pub struct State {
    pub cwd: Directories,
    /// Every directory that was left: where `cd -` and `popd` can lead.
    pub previous_dirs: Directories,
    /// A variable that is not here has whatever value the image gave it.
    pub variables: Rc<BTreeMap<String, Variable>>,
    /// `None` for a name that may or may not be a function.
    pub functions: Rc<BTreeMap<String, Option<Function>>>,
    /// Whether `exec` may have given the shell another stdin.
    pub stdin_replaced: bool,
    pub has_trap: bool,
    /// False after `exit`. What follows is still judged, but its state is ignored when branches are merged.
    pub reachable: bool,
}

#[derive(Clone, Debug)]
pub struct Function(pub Rc<Command>);

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Variable {
    pub content: Content,
    /// Certainly exported.
    pub exported: bool,
    pub may_be_readonly: bool,
    pub may_be_array: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Content {
    #[default]
    Unknown,
    Word(Rc<Arg>),
    List(Rc<[Arg]>),
}

impl Content {
    pub fn word(arg: &Arg) -> Self {
        Self::Word(Rc::new(arg.without_origin().with_many(false)))
    }

    pub fn list(args: &[Arg]) -> Self {
        Self::List(args.iter().map(Arg::without_origin).collect())
    }

    pub fn merge(&self, other: &Self) -> Self {
        match (self, other) {
            _ if self == other => self.clone(),
            (Self::Word(left), Self::Word(right)) => Self::Word(Rc::new(left.merge(right))),
            (Self::Unknown | Self::Word(_) | Self::List(_), _) => Self::Unknown,
        }
    }
}

impl Variable {
    fn merge(&self, other: &Self) -> Self {
        Self {
            content: self.content.merge(&other.content),
            exported: self.exported && other.exported,
            may_be_readonly: self.may_be_readonly || other.may_be_readonly,
            may_be_array: self.may_be_array || other.may_be_array,
        }
    }
}

/// Merges two maps entry by entry. A name that one of them lacks counts there as the default value.
fn merge_maps<T: Clone + Default>(
    left: &Rc<BTreeMap<String, T>>,
    right: &Rc<BTreeMap<String, T>>,
    merge: impl Fn(&T, &T) -> T,
) -> Rc<BTreeMap<String, T>> {
    if Rc::ptr_eq(left, right) {
        return left.clone();
    }
    let absent = T::default();
    let names = left.keys().chain(right.keys().filter(|name| !left.contains_key(*name)));
    let value = |name| merge(left.get(name).unwrap_or(&absent), right.get(name).unwrap_or(&absent));
    Rc::new(names.map(|name| (name.clone(), value(name))).collect())
}

impl State {
    pub fn new(cwd: Directories) -> Self {
        Self {
            previous_dirs: cwd.clone(),
            cwd,
            variables: Rc::default(),
            functions: Rc::default(),
            stdin_replaced: false,
            has_trap: false,
            reachable: true,
        }
    }

    /// What holds whichever of the two ways was taken.
    pub fn merge(&self, other: &Self) -> Self {
        if self.reachable != other.reachable {
            return if self.reachable { self.clone() } else { other.clone() };
        }
        Self {
            cwd: self.cwd.merge(&other.cwd),
            previous_dirs: self.previous_dirs.merge(&other.previous_dirs),
            variables: merge_maps(&self.variables, &other.variables, Variable::merge),
            functions: merge_maps(
                &self.functions,
                &other.functions,
                |left, right| if left == right { left.clone() } else { None },
            ),
            stdin_replaced: self.stdin_replaced || other.stdin_replaced,
            has_trap: self.has_trap || other.has_trap,
            reachable: self.reachable,
        }
    }

    /// Whether the two agree in everything but `reachable`.
    pub fn is_same(&self, other: &Self) -> bool {
        self.cwd == other.cwd
            && self.previous_dirs == other.previous_dirs
            && self.variables == other.variables
            && self.functions == other.functions
            && self.stdin_replaced == other.stdin_replaced
            && self.has_trap == other.has_trap
    }

    /// The cost of copying or merging this.
    pub fn size(&self) -> usize {
        self.variables.len() + self.functions.len()
    }

    pub fn content(&self, name: &str) -> &Content {
        self.variables.get(name).map_or(&Content::Unknown, |variable| &variable.content)
    }

    pub fn variable(&mut self, name: &str) -> &mut Variable {
        Rc::make_mut(&mut self.variables).entry(name.to_owned()).or_default()
    }

    pub fn move_to(&mut self, cwd: Directories) {
        self.previous_dirs = self.previous_dirs.merge(&self.cwd);
        self.cwd = cwd;
    }

    /// Makes the directory and every variable's value unknown, after code that may have changed them.
    pub fn forget_values(&mut self) {
        self.move_to(Directories::UNKNOWN);
        self.previous_dirs = Directories::UNKNOWN;
        for variable in Rc::make_mut(&mut self.variables).values_mut() {
            variable.content = Content::Unknown;
        }
    }

    /// What a new shell starts with.
    pub fn inherited(&self) -> Self {
        let inherit = |(name, variable): (&String, &Variable)| {
            let is_passed = variable.exported && !variable.may_be_array;
            let content = if is_passed { variable.content.clone() } else { Content::Unknown };
            (name.clone(), Variable { content, exported: is_passed, ..Variable::default() })
        };
        Self {
            variables: Rc::new(self.variables.iter().map(inherit).collect()),
            functions: Rc::default(),
            has_trap: false,
            ..self.clone()
        }
    }

    /// Marks no variable as certainly exported, for a command that may not be given this shell's variables.
    pub fn unexport(&mut self) {
        for variable in Rc::make_mut(&mut self.variables).values_mut() {
            variable.exported = false;
        }
    }
}

/// The state after a command, for each of its outcomes.
pub struct Flow {
    pub succeeded: State,
    pub failed: State,
}

impl Flow {
    pub fn merged(&self) -> State {
        self.succeeded.merge(&self.failed)
    }

    pub fn merge(&self, other: &Self) -> Self {
        Self { succeeded: self.succeeded.merge(&other.succeeded), failed: self.failed.merge(&other.failed) }
    }
}

impl From<State> for Flow {
    fn from(state: State) -> Self {
        Self { succeeded: state.clone(), failed: state }
    }
}
