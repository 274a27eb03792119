//! What a sed script can do besides editing its input.

use std::{iter::Peekable, str::Chars};

use super::interpreters::Reach;

type Script<'a> = Peekable<Chars<'a>>;

/// The characters of addresses, separators, and commands that take no argument.
const HARMLESS: &str = "0123456789$,~+!IM \t\n;{}=dDgGhHlnNpPqQxzF";

/// Whatever is not understood is taken to run commands.
pub fn reach(script: &str) -> Reach {
    read(&mut script.chars().peekable()).unwrap_or(Reach::Anything)
}

fn read(script: &mut Script<'_>) -> Option<Reach> {
    let mut reach = Reach::Input;
    while let Some(command) = script.next() {
        match command {
            _ if HARMLESS.contains(command) => {}
            '/' => regex(script, '/')?,
            '\\' => {
                let delimiter = delimiter(script)?;
                regex(script, delimiter)?;
            }
            's' | 'y' => {
                let delimiter = delimiter(script)?;
                if command == 's' {
                    regex(script, delimiter)?;
                } else {
                    text(script, delimiter)?;
                }
                text(script, delimiter)?;
                // The flags `e` and `w` are left to be read as the commands of the same names.
                while script.next_if(|flag| flag.is_ascii_digit() || "gpiImM \t".contains(*flag)).is_some() {}
            }
            'a' | 'i' | 'c' => text(script, '\n').unwrap_or_default(),
            // Versions of sed end a label at different characters, so no command may come before the next separator.
            ':' | 'b' | 't' | 'T' => {
                while script.next_if(|c| *c == ' ').is_some() {}
                while script.next_if(|c| c.is_alphanumeric() || *c == '_').is_some() {}
                while script.next_if(|c| " }".contains(*c)).is_some() {}
                if script.peek().is_some_and(|next| !";\n".contains(*next)) {
                    return None;
                }
            }
            '#' | 'r' | 'R' => {
                if command != '#' {
                    reach = Reach::OtherFiles;
                }
                while script.next_if(|c| *c != '\n').is_some() {}
            }
            _ => return None,
        }
    }
    Some(reach)
}

fn delimiter(script: &mut Script<'_>) -> Option<char> {
    script.next().filter(|c| c.is_ascii_punctuation() && !"\\[]".contains(*c))
}

/// Skips past the next unescaped `end`.
fn text(script: &mut Script<'_>, end: char) -> Option<()> {
    loop {
        match script.next()? {
            '\\' => drop(script.next()?),
            c if c == end => return Some(()),
            _ => {}
        }
    }
}

fn regex(script: &mut Script<'_>, end: char) -> Option<()> {
    loop {
        match script.next()? {
            '\\' => drop(script.next()?),
            '[' => bracket(script)?,
            '\n' => return None,
            c if c == end => return Some(()),
            _ => {}
        }
    }
}

/// Inside brackets, a delimiter and a backslash are ordinary characters.
fn bracket(script: &mut Script<'_>) -> Option<()> {
    script.next_if_eq(&'^');
    script.next_if_eq(&']');
    loop {
        match script.next()? {
            ']' => return Some(()),
            '[' if script.next_if_eq(&':').is_some() => {
                while script.next_if(char::is_ascii_lowercase).is_some() {}
                script.next_if_eq(&':')?;
                script.next_if_eq(&']')?;
            }
            '[' if script.peek().is_some_and(|next| ".=".contains(*next)) => return None,
            '\n' => return None,
            _ => {}
        }
    }
}
