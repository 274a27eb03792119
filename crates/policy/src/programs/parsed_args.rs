//! Sorts a command's arguments into flags, their values and operands.

use super::{
    grammars::{self, Grammar, Operands},
    list_contains,
};
use crate::arg::Arg;

#[derive(Debug, Default)]
pub struct ParsedArgs {
    pub flags: Vec<Flag>,
    pub operands: Vec<Operand>,
    /// The grammar last used: the subcommand's, if there is one.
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

    /// Whether the flag is `full`, an abbreviation of it, or one of its synonyms.
    pub fn means(&self, full: &str) -> bool {
        let mut synonyms = self.grammar.synonyms.iter().filter(|group| list_contains(group, full));
        self.is_spelling_of(full)
            || synonyms.any(|group| group.split_ascii_whitespace().any(|synonym| self.is_spelling_of(synonym)))
    }

    fn is_spelling_of(&self, full: &str) -> bool {
        if self.name == full {
            return true;
        }
        // A name that is an option in its own right abbreviates no other.
        let is_long_prefix = self.name.len() > 2 && self.name.starts_with("--") && full.starts_with(&self.name);
        if is_long_prefix && !self.is_known() {
            return true;
        }
        self.grammar.long_with_one_dash && self.name.trim_start_matches('-') == full.trim_start_matches('-')
    }

    pub fn is_known(&self) -> bool {
        self.grammar.knows(&self.name)
    }

    /// The flag's value or, where the grammar does not say that it takes one, the next word.
    pub fn value_or_next_word<'a>(&'a self, args: &'a [Arg]) -> Option<&'a Arg> {
        self.value.as_ref().or(args.get(self.index + 1))
    }

    /// The flag's value, if that could name a file.
    pub fn path(&self, args: &[Arg]) -> Option<Arg> {
        if list_contains(self.grammar.texts, &self.name) {
            return None;
        }
        if let Some(value) = &self.value {
            return Some(value.clone());
        }
        // In `-xf/etc/passwd`, any letter could be the one that takes the rest.
        let word = &args[self.index];
        if word.text.starts_with(&self.name)
            && let Some(start) = word.text.find(['/', '.'])
        {
            return Some(word.after(start));
        }
        // The unknown part of the word could be a path.
        word.gap.is_some().then(|| word.after(word.text.len()))
    }
}

/// The last option in a word: the only one that can take a value.
struct LastOption {
    name: String,
    /// A value in the same word, as in `--file=x` or `-fx`.
    attached: Option<Arg>,
    /// False if an earlier letter of the cluster may have taken this one as its value.
    certain: bool,
}

/// How far an option reaches.
struct OptionEnd {
    /// The last argument that it takes.
    index: usize,
    /// Whether the argument after that may still be its value.
    next_may_be_value: bool,
}

impl ParsedArgs {
    /// Reads the arguments after the program, which is `args[0]`.
    pub fn of(args: &[Arg], program: &str) -> Self {
        let grammar = grammars::find(program, "");
        if grammar.operands == Operands::Expression {
            return Self::of_expression(args, grammar);
        }
        let mut parsed_args = Self::default();
        if !grammar.has_subcommands {
            parsed_args.read(args, 1, grammar, false);
            return parsed_args;
        }
        let index = parsed_args.read(args, 1, grammar, true);
        if let Some(subcommand) = args.get(index) {
            let is_certain =
                parsed_args.operands.first().is_some_and(|first| !first.may_be_value && !first.may_be_flag);
            let name = subcommand.literal().filter(|name| is_certain && !name.is_empty());
            // The subcommand's name is no path.
            for operand in &mut parsed_args.operands {
                operand.is_path = operand.may_be_flag;
            }
            let subcommand_grammar = name.map_or(&Grammar::UNKNOWN, |name| grammars::find(program, name));
            parsed_args.read(args, index + 1, subcommand_grammar, false);
        }
        parsed_args
    }

    /// Reads options from `start` up to the first operand, and returns where that is.
    pub fn of_options(args: &[Arg], start: usize, grammar: &'static Grammar) -> (Self, usize) {
        let mut parsed_args = Self::default();
        let end = parsed_args.read(args, start, grammar, true);
        (parsed_args, end)
    }

    /// Whether every option is in the grammar, so that each word's role is certain.
    pub fn is_certain(&self) -> bool {
        self.flags.iter().all(Flag::is_known) && !self.may_have_unknown_flag()
    }

    /// Whether a partly unknown word could turn out to be a flag.
    pub fn may_have_unknown_flag(&self) -> bool {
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
            let embedded = embedded_path(&word);
            [Some(word), embedded].into_iter().flatten()
        })
    }

    /// Reads the arguments from `start` on, and returns the index at which it stopped.
    fn read(&mut self, args: &[Arg], start: usize, grammar: &'static Grammar, stops_at_operand: bool) -> usize {
        self.grammar = Some(grammar);
        let first_operand = self.operands.len();
        let mut index = start;
        // Whether the current word may be the value of the option before it.
        let mut may_be_value = false;
        // Whether the options have ended, so that every further word is an operand.
        let mut ended = false;
        while let Some(arg) = args.get(index) {
            let is_option = arg.text.len() > 1 && arg.text.starts_with(|c| grammar.option_signs.contains(c));
            if !ended && arg.is("--") {
                self.flags.push(Flag { name: arg.text.clone(), index, value: None, certain: !may_be_value, grammar });
                ended = !may_be_value || grammar.dashes_always_end;
                may_be_value = false;
            } else if !ended
                && is_option
                && let Some(end) = self.option(args, index, grammar, may_be_value)
            {
                index = end.index;
                may_be_value = end.next_may_be_value;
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
            && !self.may_have_unknown_flag()
            && let Some(first) = self.operands.get_mut(first_operand)
        {
            first.is_path = args[first.index].is_many();
        }
        index
    }

    /// Reads the option or cluster at `index`, and its value. `may_be_value` says that the word may instead be the
    /// value of the option before it. `None` if too little of the word is known to tell which option it is.
    fn option(
        &mut self,
        args: &[Arg],
        index: usize,
        grammar: &'static Grammar,
        may_be_value: bool,
    ) -> Option<OptionEnd> {
        let arg = &args[index];
        if arg.is_many() {
            return None;
        }
        let before_equals = arg.text.split('=').next().unwrap_or_default();
        let is_long = grammar.long_with_one_dash || before_equals.starts_with("--") || grammar.is_long(before_equals);
        let LastOption { name, attached, certain } =
            if is_long { long_option(arg, before_equals)? } else { self.cluster(arg, index, grammar)? };

        // A flag that may itself be a value takes none for certain: in `-x -m --force`, `-m` may belong to `-x`.
        let is_surely_flag = certain && !may_be_value;
        let next = args.get(index + 1).filter(|next| is_surely_flag || !next.may_be_flag());
        let detached = if attached.is_none() && grammar.takes_value(&name) { next } else { None };
        let has_value = attached.is_some() || detached.is_some();
        let is_surely_switch = certain && grammar.is_switch(&name);
        // A value that may be several words, or may not belong to this flag, is listed as an operand too.
        if let Some(value) = detached
            && (value.is_many() || !is_surely_flag)
        {
            let may_be_flag = value.may_be_flag();
            self.operands.push(Operand { index: index + 1, may_be_value: true, may_be_flag, is_path: true });
        }
        let value = attached.or_else(|| detached.cloned());
        self.flags.push(Flag { name, index, value, certain, grammar });
        Some(OptionEnd {
            index: if detached.is_some() { index + 1 } else { index },
            next_may_be_value: !has_value && !is_surely_switch,
        })
    }

    /// Reads short options such as `-xvf`. Records a flag for each distinct letter but the last, which it returns.
    fn cluster(&mut self, arg: &Arg, index: usize, grammar: &'static Grammar) -> Option<LastOption> {
        // One bit for each ASCII character.
        let mut seen = 0_u128;
        let mut certain = true;
        let mut last: Option<String> = None;
        let mut attached = None;
        for (at, letter) in arg.text.char_indices().skip(1).filter(|(_, letter)| letter.is_ascii()) {
            let bit = 1 << letter as u32;
            if seen & bit != 0 {
                continue;
            }
            seen |= bit;
            let name = format!("-{letter}");
            if let Some(previous) = last.take() {
                let is_switch = grammar.is_switch(&previous);
                self.flags.push(Flag { name: previous, index, value: None, certain, grammar });
                certain &= is_switch;
            }
            let takes_rest = grammar.takes_value(&name) || list_contains(grammar.optional, &name);
            last = Some(name);
            if takes_rest {
                attached = Some(arg.after(at + 1)).filter(|value| !value.is(""));
                break;
            }
        }
        // An unknown part that is neither a value nor a number could hold more letters.
        if attached.is_none() && arg.sample_text().is_none() {
            return None;
        }
        Some(LastOption { name: last?, attached, certain })
    }

    /// The arguments of `find`. The commands in it are left out.
    fn of_expression(args: &[Arg], grammar: &'static Grammar) -> Self {
        let mut parsed_args = Self { grammar: Some(grammar), ..Self::default() };
        let mut index = 1;
        while let Some(arg) = args.get(index) {
            let Some(name) = arg.literal().filter(|text| text.starts_with('-')) else {
                if !arg.literal().is_some_and(|text| list_contains("( ) ! ,", text)) {
                    parsed_args.operands.push(Operand {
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
            let taken = if list_contains(grammars::FIND_COMMANDS, name) {
                command_end(args, index) - index
            } else if value.is_none() {
                0
            } else if name == "-fprintf" && single(2).is_some() {
                2
            } else {
                1
            };
            parsed_args.flags.push(Flag { name: name.to_owned(), index, value, certain: true, grammar });
            index += taken + 1;
        }
        parsed_args
    }
}

/// `--name` or `--name=value`. `None` if the name may go on into an unknown part of the word.
fn long_option(arg: &Arg, name: &str) -> Option<LastOption> {
    let has_value = name.len() < arg.text.len();
    if !has_value && arg.gap.is_some() {
        return None;
    }
    let attached = has_value.then(|| arg.after(name.len() + 1));
    Some(LastOption { name: name.to_owned(), attached, certain: true })
}

/// The path inside a word such as `if=/etc/passwd`, `@../list` or `file:notes`.
fn embedded_path(word: &Arg) -> Option<Arg> {
    let first_sign = ["=/", "=..", "@/", "@.."].iter().filter_map(|sign| word.text.find(sign)).min();
    match first_sign {
        Some(sign) => Some(word.after(sign + 1)),
        None if word.text.starts_with("file:") => Some(word.after("file:".len())),
        None => None,
    }
}

/// Where the command after the `-exec` at `start` ends.
pub fn command_end(args: &[Arg], start: usize) -> usize {
    let ends = |index: &usize| args[*index].is(";") || (args[*index].is("+") && args[index - 1].is("{}"));
    (start + 1..args.len()).find(ends).unwrap_or(args.len())
}
