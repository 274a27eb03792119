//! Assignments, and the builtins that make them.

use std::rc::Rc;

use super::{
    Fact, Invocation, Role,
    expand::scalar,
    state::{Content, State},
    walker::{WalkResult, Walker},
};
use crate::{
    arg::{Arg, GapKind},
    programs::{list_contains, parsed_args::ParsedArgs, variables},
    syntax::{Assignment, Piece, is_name},
};

/// Longer values are not followed, which keeps `x=$x$x` from growing.
const MAX_VALUE_BYTES: usize = 16 << 10;

impl Walker {
    pub fn assign(&mut self, name: &str, content: Content, state: &mut State) {
        let (value, size) = match &content {
            Content::Word(value) => (value.literal(), value.size()),
            Content::List(values) => (None, values.iter().map(|value| value.size() + 8).sum()),
            Content::Unknown => (None, 0),
        };
        if variables::is_guarded(name, value) {
            self.record(Fact::Variable { name: name.to_owned() });
        }
        if !is_name(name) {
            return;
        }
        self.change_count += 1;
        let content = if size > MAX_VALUE_BYTES { Content::Unknown } else { content };
        let variable = state.variable(name);
        variable.content = if variable.may_be_readonly { variable.content.merge(&content) } else { content };
    }

    pub fn export(&mut self, name: &str, value: &Arg, state: &mut State) {
        self.assign(name, Content::word(value), state);
        if is_name(name) {
            state.variable(name).exported = true;
        }
    }

    pub fn assignment(
        &mut self,
        Assignment { name, index, append, value }: &Assignment,
        state: &mut State,
    ) -> WalkResult<()> {
        let content = if let [Piece::Array(elements)] = &value.pieces[..] {
            let elements = self.words(elements, state)?;
            match (append, state.content(name)) {
                (false, _) => Content::list(&elements),
                (true, Content::List(old)) => Content::list(&[old, &elements[..]].concat()),
                (true, Content::Unknown | Content::Word(_)) => Content::Unknown,
            }
        } else {
            let value = self.one_word(value, state)?;
            appended(name, *append, &value, state)
        };
        if let Some(index) = index {
            self.arithmetic(index, state)?;
        }
        if index.is_some() || matches!(value.pieces[..], [Piece::Array(_)]) {
            state.variable(name).may_be_array = true;
        }
        self.assign(name, if index.is_some() { Content::Unknown } else { content }, state);
        Ok(())
    }

    /// An argument that the shell takes as a name. One with a subscript would be evaluated.
    pub fn variable_name<'a>(&mut self, arg: &'a Arg) -> Option<&'a str> {
        let name = arg.literal().filter(|name| is_name(name));
        if name.is_none() {
            self.undecidable(
                arg.to_string(),
                "the shell would take it as the name of a variable, and it is no plain name",
            );
        }
        name
    }

    /// Sets variables to values that only running the command would tell.
    pub fn read_into<'a>(&mut self, names: impl Iterator<Item = &'a Arg>, may_be_array: bool, state: &mut State) {
        for name in names {
            if let Some(name) = self.variable_name(name) {
                self.assign(name, Content::Unknown, state);
                state.variable(name).may_be_array |= may_be_array;
            }
        }
    }

    /// `export`, `local`, `declare` and `readonly`.
    pub fn declare(&mut self, args: &[Arg], options: &ParsedArgs, operands: &[Arg], state: &mut State) {
        let builtin = args[0].text.as_str();
        let prints = operands.is_empty() || options.has("-p");
        self.record_command(Invocation {
            role: if prints { Role::Direct } else { Role::Wrapper },
            ..Invocation::new(args, &state.cwd)
        });
        if builtin == "local" && self.call_stack.is_empty() {
            self.undecidable_command(args, "`local` is outside a function");
        }
        let is_readonly = builtin == "readonly" || options.has("-r");
        if self.in_posix_shell && (list_contains("declare typeset", builtin) || !options.flags.is_empty()) {
            self.undecidable_command(args, "`sh` may not have this builtin; use `bash -c`");
        } else if is_readonly && state.has_trap {
            self.undecidable_command(args, "it could make an assignment in a trap fail");
        }
        let is_scoped = !list_contains("export readonly", builtin);
        for operand in operands {
            // What stands before the `=`: `name`, or `name+` when appending.
            let target = operand.text.split_once('=').map(|(target, _)| target).filter(|_| !operand.is_many());
            let name = match target {
                Some(target) => Arg::known(target.trim_end_matches('+')),
                None => operand.clone(),
            };
            let Some(name) = self.variable_name(&name) else { continue };
            let value = target.map(|target| operand.after(target.len() + 1));
            let mut is_local = false;
            if is_scoped && let Some((_, locals)) = self.call_stack.last_mut() {
                locals.push(name.to_owned());
                is_local = true;
            }
            let is_list = value.as_ref().is_some_and(|value| value.gap_kind() == Some(GapKind::Elements));
            // By the time a trap's handler runs, any variable may have become an array.
            let may_be_array =
                is_list || options.has("-a") || variables::is_managed_by_shell(name) || (is_scoped && state.has_trap);
            let variable = state.variable(name);
            variable.may_be_array |= may_be_array;
            if variable.may_be_array && !is_list && value.as_ref().is_some_and(|value| value.could_have("(", ")")) {
                self.undecidable_command(args, "the shell would expand the value again, as the elements of an array");
            }
            match value {
                Some(value) if !is_list && !prints => {
                    let appends = target.is_some_and(|target| target.ends_with('+'));
                    let content =
                        if appends && is_local { Content::Unknown } else { appended(name, appends, &value, state) };
                    self.assign(name, content, state);
                }
                Some(_) => self.assign(name, Content::Unknown, state),
                None if is_local => self.assign(name, Content::Unknown, state),
                None => {}
            }
            let variable = state.variable(name);
            variable.exported =
                !prints && (builtin == "export" || options.has("-x") || (variable.exported && !is_local));
            variable.may_be_readonly |= is_readonly;
        }
    }

    pub fn unset(&mut self, names: &[Arg], state: &mut State) {
        for name in names {
            let Some(name) = self.variable_name(name) else { continue };
            if list_contains(variables::GUARDED_WHEN_UNSET, name) {
                self.record(Fact::Variable { name: name.to_owned() });
            }
            self.change_count += 1;
            let variable = state.variable(name);
            variable.content = Content::Unknown;
            variable.exported = false;
            if state.functions.contains_key(name) {
                Rc::make_mut(&mut state.functions).insert(name.to_owned(), None);
            }
        }
    }
}

fn appended(name: &str, appends: bool, value: &Arg, state: &State) -> Content {
    let mut whole = if appends { scalar(name, state) } else { Arg::default() };
    whole.append(value);
    Content::word(&whole)
}
