//! Sorts a command's arguments into flags, their values and operands.

use super::{
    grammars::{self, Grammar, Operands},
    listed,
};
use crate::arg::Arg;

#[derive(Debug, Default)]
pub struct Reading {
    pub flags: Vec<Flag>,
    pub operands: Vec<Operand>,
    /// That of the subcommand, if there is one.
    grammar: Option<&'static Grammar>,
}

#[derive(Debug)]
pub struct Flag {
    /// `--name` or `-n`. A cluster gives a flag for each letter.
    pub name: String,
    pub index: usize,
    pub value: Option<Arg>,
    /// False for what may be part of another flag's value.
    pub certain: bool,
    pub grammar: &'static Grammar,
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub index: usize,
    /// It follows a flag that may take a value.
    pub may_be_value: bool,
    /// It is not known well enough to rule out a flag.
    pub may_be_flag: bool,
    pub is_path: bool,
}

impl Flag {
    /// Whether the flag is one of `list`, or an abbreviation of one.
    pub fn abbreviates(&self, list: &str) -> bool {
        list.split_ascii_whitespace().any(|full| self.means(full))
    }

    pub fn means(&self, full: &str) -> bool {
        let is = |full: &str| {
            self.name == full
                || (self.name.len() > 2
                    && self.name.starts_with("--")
                    && full.starts_with(&self.name)
                    && !self.is_known())
                || (self.grammar.long_with_one_dash
                    && self.name.trim_start_matches('-') == full.trim_start_matches('-'))
        };
        let mut synonyms = self.grammar.synonyms.iter().filter(|group| listed(group, full));
        is(full) || synonyms.any(|group| group.split_ascii_whitespace().any(is))
    }

    pub fn is_known(&self) -> bool {
        self.grammar.knows(&self.name)
    }

    /// The flag's value or, where the grammar does not say that it takes one, the next word.
    pub fn given<'a>(&'a self, args: &'a [Arg]) -> Option<&'a Arg> {
        self.value.as_ref().or(args.get(self.index + 1))
    }

    /// The flag's value, if that could name a file.
    pub fn path(&self, args: &[Arg]) -> Option<Arg> {
        if listed(self.grammar.texts, &self.name) {
            return None;
        }
        // In `-xf/etc/passwd`, any letter could be the one that takes the rest.
        self.value.clone().or_else(|| {
            let word = &args[self.index];
            let start = word.text.find(['/', '.']).filter(|_| word.text.starts_with(&self.name));
            start.or(word.gap.as_ref().map(|_| word.text.len())).map(|start| word.after(start))
        })
    }
}

impl Reading {
    /// Reads the arguments after the program, which is `args[0]`.
    pub fn of(args: &[Arg], program: &str) -> Self {
        let grammar = grammars::find(program, "");
        if grammar.operands == Operands::Expression {
            return Self::of_expression(args, grammar);
        }
        let mut reading = Self::default();
        if !grammar.has_subcommands {
            reading.read(args, 1, grammar, false);
            return reading;
        }
        let index = reading.read(args, 1, grammar, true);
        if let Some(subcommand) = args.get(index) {
            let is_certain = reading.operands.first().is_some_and(|first| !first.may_be_value && !first.may_be_flag);
            let name = subcommand.literal().filter(|name| is_certain && !name.is_empty());
            reading.operands.iter_mut().for_each(|operand| operand.is_path = operand.may_be_flag);
            reading.read(args, index + 1, name.map_or(&Grammar::UNKNOWN, |name| grammars::find(program, name)), false);
        }
        reading
    }

    /// Reads options from `start` up to the first operand, and returns where that is.
    pub fn of_options(args: &[Arg], start: usize, grammar: &'static Grammar) -> (Self, usize) {
        let mut reading = Self::default();
        let end = reading.read(args, start, grammar, true);
        (reading, end)
    }

    /// Whether every option is in the grammar, so that each word's role is certain.
    pub fn is_certain(&self) -> bool {
        self.flags.iter().all(Flag::is_known) && !self.has_unsure_word()
    }

    pub fn has_unsure_word(&self) -> bool {
        self.operands.iter().any(|operand| operand.may_be_flag)
    }

    /// Whether the command also works on what lies under the directories that it is given.
    pub fn is_recursive(&self) -> bool {
        self.has("-r -R --recursive")
            || self.grammar.is_some_and(|grammar| grammar.recursive == grammars::ALWAYS || self.has(grammar.recursive))
    }

    pub fn named<'a>(&'a self, list: &'a str) -> impl Iterator<Item = &'a Flag> {
        self.flags.iter().filter(move |flag| flag.abbreviates(list))
    }

    pub fn has(&self, list: &str) -> bool {
        self.named(list).next().is_some()
    }

    pub fn values<'a>(&'a self, list: &'a str) -> impl Iterator<Item = &'a Arg> {
        self.named(list).filter_map(|flag| flag.value.as_ref())
    }

    /// Every argument that could name a file, and the files in words such as `if=/etc/passwd` and `@/etc/passwd`.
    pub fn paths<'a>(&'a self, args: &'a [Arg]) -> impl Iterator<Item = Arg> {
        let operands =
            self.operands.iter().filter(|operand| operand.is_path).map(|operand| args[operand.index].clone());
        operands.chain(self.flags.iter().filter_map(|flag| flag.path(args))).flat_map(|word| {
            let start =
                ["=/", "=..", "@/", "@.."].iter().filter_map(|sign| word.text.find(sign)).min().map(|sign| sign + 1);
            let start = start.or(word.text.starts_with("file:").then_some("file:".len()));
            let embedded = start.map(|start| word.after(start));
            [Some(word), embedded].into_iter().flatten()
        })
    }

    fn read(&mut self, args: &[Arg], start: usize, grammar: &'static Grammar, stops_at_operand: bool) -> usize {
        self.grammar = Some(grammar);
        let first_operand = self.operands.len();
        let mut index = start;
        let (mut may_be_value, mut ended) = (false, false);
        while let Some(arg) = args.get(index) {
            let is_option = arg.text.len() > 1 && arg.text.starts_with(|c| grammar.option_signs.contains(c));
            if !ended && arg.is("--") {
                self.flags.push(Flag { name: arg.text.clone(), index, value: None, certain: !may_be_value, grammar });
                ended = !std::mem::take(&mut may_be_value) || grammar.dashes_always_end;
            } else if !ended
                && is_option
                && let Some(next) = self.option(args, index, grammar, may_be_value)
            {
                (index, may_be_value) = next;
            } else {
                let may_be_flag = !ended && arg.gap.is_some() && arg.may_be_flag();
                let is_path = may_be_flag || grammar.operands != Operands::Texts;
                self.operands.push(Operand { index, may_be_value, may_be_flag, is_path });
                if stops_at_operand {
                    break;
                }
                may_be_value = may_be_flag;
                ended |= grammar.options_come_first;
            }
            index += 1;
        }
        if let Operands::TextThenPaths { unless } = grammar.operands
            && !self.has(unless)
            && !self.has_unsure_word()
            && let Some(first) = self.operands.get_mut(first_operand)
        {
            first.is_path = args[first.index].is_many();
        }
        index
    }

    /// Returns the last index that the option takes, and whether the word after that may still be its value.
    /// `None` if too little of the word is known to tell which option it is.
    fn option(
        &mut self,
        args: &[Arg],
        index: usize,
        grammar: &'static Grammar,
        doubted: bool,
    ) -> Option<(usize, bool)> {
        let arg = &args[index];
        if arg.is_many() {
            return None;
        }
        let flag = |name: String, value, certain| Flag { name, index, value, certain, grammar };
        let whole = arg.text.split('=').next().unwrap_or_default();
        let (name, attached, certain) =
            if grammar.long_with_one_dash || whole.starts_with("--") || grammar.is_long(whole) {
                let attached = (whole.len() < arg.text.len()).then(|| arg.after(whole.len() + 1));
                (attached.is_some() || arg.gap.is_none()).then_some(())?;
                (whole.to_owned(), attached, true)
            } else {
                let (mut seen, mut certain, mut last) = (0_u128, true, None::<String>);
                let mut attached = None;
                for (at, letter) in arg.text.char_indices().skip(1).filter(|(_, letter)| letter.is_ascii()) {
                    let is_new = seen & (1 << letter as u32) == 0;
                    seen |= 1 << letter as u32;
                    if !is_new {
                        continue;
                    }
                    let name = format!("-{letter}");
                    if let Some(previous) = last.take() {
                        let is_switch = grammar.is_switch(&previous);
                        self.flags.push(flag(previous, None, certain));
                        certain &= is_switch;
                    }
                    let takes_rest = grammar.takes_value(&name) || listed(grammar.optional, &name);
                    last = Some(name);
                    if takes_rest {
                        attached = Some(arg.after(at + 1)).filter(|value| !value.is(""));
                        break;
                    }
                }
                (attached.is_some() || arg.sample().is_some()).then_some(())?;
                (last?, attached, certain)
            };
        // A flag that may itself be a value takes none for certain: in `-x -m --force`, `-m` may belong to `-x`.
        let next = args.get(index + 1).filter(|next| (certain && !doubted) || !next.may_be_flag());
        let detached = next.filter(|_| attached.is_none() && grammar.takes_value(&name));
        let is_open = attached.is_none() && detached.is_none() && !(certain && grammar.is_switch(&name));
        let is_shaky = doubted || !certain;
        if let Some(value) = detached.filter(|value| value.is_many() || is_shaky) {
            let may_be_flag = value.may_be_flag();
            self.operands.push(Operand { index: index + 1, may_be_value: true, may_be_flag, is_path: true });
        }
        self.flags.push(flag(name, attached.or_else(|| detached.cloned()), certain));
        Some((index + usize::from(detached.is_some()), is_open))
    }

    /// The arguments of `find`. The commands in it are left out.
    fn of_expression(args: &[Arg], grammar: &'static Grammar) -> Self {
        let mut reading = Self { grammar: Some(grammar), ..Self::default() };
        let mut index = 1;
        while let Some(arg) = args.get(index) {
            let Some(name) = arg.literal().filter(|text| text.starts_with('-')) else {
                if !arg.literal().is_some_and(|text| listed("( ) ! ,", text)) {
                    reading.operands.push(Operand {
                        index,
                        may_be_value: false,
                        may_be_flag: arg.may_be_flag(),
                        is_path: true,
                    });
                }
                index += 1;
                continue;
            };
            let single = |offset| args.get(index + offset).filter(|value: &&Arg| !value.is_many());
            let value = single(1).filter(|_| grammar.takes_value(name) || name.starts_with("-newer")).cloned();
            let taken = if listed(grammars::FIND_COMMANDS, name) {
                command_end(args, index) - index
            } else {
                usize::from(value.is_some()) + usize::from(value.is_some() && name == "-fprintf" && single(2).is_some())
            };
            reading.flags.push(Flag { name: name.to_owned(), index, value, certain: true, grammar });
            index += taken + 1;
        }
        reading
    }
}

/// Where the command after the `-exec` at `start` ends.
pub fn command_end(args: &[Arg], start: usize) -> usize {
    let ends = |index: &usize| args[*index].is(";") || (args[*index].is("+") && args[index - 1].is("{}"));
    (start + 1..args.len()).find(ends).unwrap_or(args.len())
}
