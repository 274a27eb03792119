//! Arithmetic. Bash evaluates the value of each variable in it as more arithmetic, and a subscript in there can run
//! commands, so an expression is decidable only if all its variables are known to hold numbers.

use super::{
    expand::scalar,
    state::{Content, State},
    walker::{WalkResult, Walker},
};
use crate::{
    arg::Arg,
    programs::{list_contains, variables},
    syntax::{Word, is_name},
};

/// Marks the place of an unknown number in the expression's text. The number may also be empty.
const NUMBER: char = '\0';

impl Walker {
    pub fn arithmetic(&mut self, expression: &Word, state: &mut State) -> WalkResult<()> {
        self.nested(|walker| {
            let mut text = String::new();
            let mut is_known = true;
            for piece in &expression.pieces {
                let value = walker.one_word(&Word::of(vec![piece.clone()]), state)?;
                is_known &= append_to_expression(&mut text, &value);
            }
            walker.evaluate(&text, is_known, state)
        })
    }

    /// `((...))`, which unlike an expansion is certain to be evaluated.
    pub fn arithmetic_command(&mut self, expression: &Word, state: &mut State) -> WalkResult<()> {
        self.arithmetic(expression, state)?;
        let [piece] = &expression.pieces[..] else { return Ok(()) };
        let Some(text) = piece.bare() else { return Ok(()) };
        // Evaluation stops at an error, so only the leading assignments of plain numbers are certain.
        for part in text.split(',') {
            let Some((name, value)) = part.split_once('=') else { break };
            let name = name.trim();
            let value = value.trim();
            if !is_name(name) || !value.parse::<i32>().is_ok_and(|number| number.to_string() == value) {
                break;
            }
            self.assign(name, Content::word(&Arg::number()), state);
        }
        Ok(())
    }

    /// An argument that the shell takes as arithmetic.
    pub fn evaluate_word(&mut self, value: &Arg, state: &mut State) -> WalkResult<()> {
        let mut text = String::new();
        let is_known = append_to_expression(&mut text, value);
        self.evaluate(&text, is_known, state)
    }

    /// Tracks the variables that the expression may assign, and records it as undecidable unless every variable that
    /// it reads holds a number.
    fn evaluate(&mut self, text: &str, mut is_known: bool, state: &mut State) -> WalkResult<()> {
        let in_token = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '#' | NUMBER);
        is_known &= text.chars().all(|c| in_token(c) || " \t\n+-*/%<>=!~^&|?:,()".contains(c));
        let packed = text.replace([' ', NUMBER], "");
        let comparisons_removed = packed.replace("==", "").replace("!=", "");
        let may_assign = comparisons_removed.contains('=') || packed.contains("++") || packed.contains("--");
        let mut rest = text;
        while let Some(start) = rest.find(in_token) {
            let length = rest[start..].find(|c| !in_token(c)).unwrap_or(rest.len() - start);
            let before = rest[..start].trim_end();
            let token = &rest[start..start + length];
            rest = &rest[start + length..];
            self.charge_work(1, 0)?;
            let is_number = token.trim_start_matches(NUMBER).chars().next().is_none_or(|first| first.is_ascii_digit());
            if is_number {
                continue;
            }
            let after = rest.trim_start();
            let is_only_assigned = after.starts_with('=')
                && !after[1..].trim_start_matches(NUMBER).starts_with('=')
                && (before.is_empty() || before.ends_with([',', '(']));
            let old = scalar(token, state);
            is_known &= is_name(token) && (is_only_assigned || old.is_number());
            if may_assign && is_name(token) && (is_only_assigned || !list_contains(variables::NUMERIC, token)) {
                self.assign(token, Content::word(&old.merge(&Arg::number())), state);
            }
        }
        if !is_known {
            let why = "its arithmetic uses a value that is not known to be a number, and such a value can run commands";
            self.undecidable(format!("(({}))", text.replace(NUMBER, "<number>")), why);
        }
        Ok(())
    }
}

/// Appends the value, with a marker for its unknown part. Returns false if that part may be anything but a number.
fn append_to_expression(text: &mut String, value: &Arg) -> bool {
    text.push_str(&value.text);
    let is_known = value.sample_text().is_some();
    if value.gap.is_some() {
        text.extend([if is_known { "\0" } else { "<unknown>" }, value.suffix()]);
    }
    is_known
}
