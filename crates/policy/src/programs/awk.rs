//! What an awk program can do besides printing.

use super::{interpreters::Reach, list_contains};

/// Words after which a slash starts a regular expression.
const KEYWORDS: &str = "print printf return else do in case exit delete";

/// Whatever is not understood is taken to run commands.
pub fn reach(program: &str) -> Reach {
    // Without these there is nothing to find, wherever strings and regular expressions turn out to end.
    let joined = program.replace("\\\n", "");
    let is_inert = !joined.replace("||", "").replace(">=", "").contains(['|', '>', '@']) && !joined.contains("system");
    let is_harmless = is_inert || only_prints(program).is_some();
    // Gawk opens a socket for a name under `/inet`.
    if !is_harmless || joined.contains("\"/inet") {
        Reach::Anything
    } else if joined.contains("getline") || joined.contains("ARGV") {
        Reach::OtherFiles
    } else {
        Reach::Input
    }
}

/// What a `/` would mean at the current point of the program.
#[derive(Clone, Copy, PartialEq)]
enum Slash {
    Divides,
    StartsRegex,
    /// Versions of awk disagree.
    Ambiguous,
}

/// Scans the program's tokens. `None` if it may run a command or redirect output, or cannot be read for certain.
fn only_prints(program: &str) -> Option<()> {
    let mut rest = program;
    let mut slash = Slash::StartsRegex;
    // For each open parenthesis, whether it holds the condition of a statement.
    let mut open = Vec::new();
    // In a `print`, `>` redirects unless it is inside further parentheses.
    let mut print_depth = None;
    let mut previous = "";
    while let Some(first) = rest.chars().next() {
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.';
        let length = match first {
            '"' => 1 + string_length(&rest[1..])?,
            '/' if slash == Slash::StartsRegex => 1 + regex_length(&rest[1..])?,
            '/' if slash == Slash::Ambiguous => return None,
            '#' => rest.find('\n').unwrap_or(rest.len()),
            _ if is_word(first) => rest.find(|c| !is_word(c)).unwrap_or(rest.len()),
            _ if ["||", "&&", "++", "--", ">="].iter().any(|pair| rest.starts_with(pair)) => 2,
            _ => first.len_utf8(),
        };
        let (token, after) = rest.split_at(length);
        rest = after;
        slash = match token {
            " " | "\t" => continue,
            _ if first == '#' => continue,
            "|" | "@" | "\\" => return None,
            _ if !first.is_ascii_graphic() && first != '\n' => return None,
            ">" if print_depth.is_some_and(|depth| open.len() <= depth) => return None,
            "(" => {
                open.push(list_contains("if while for", previous));
                Slash::StartsRegex
            }
            ")" if open.pop()? => Slash::Ambiguous,
            "++" | "--" | "length" | "getline" | "$" => Slash::Ambiguous,
            ")" | "]" => Slash::Divides,
            "system" => return None,
            // A number needs no space after it: `1system("x")` is a call.
            _ if is_word(first) && !crate::syntax::is_name(token) && token.parse::<f64>().is_err() => return None,
            _ if list_contains(KEYWORDS, token) => Slash::StartsRegex,
            _ if is_word(first) || first == '"' || (first == '/' && length > 1) => Slash::Divides,
            _ => Slash::StartsRegex,
        };
        print_depth = match token {
            "print" | "printf" => Some(open.len()),
            ";" | "}" => None,
            "\n" if !list_contains(", && || ? :", previous) && open.is_empty() => None,
            _ => print_depth,
        };
        if token != "\n" {
            previous = token;
        }
    }
    Some(())
}

/// The length up to and with the closing quote.
fn string_length(text: &str) -> Option<usize> {
    let mut escaped = false;
    let end = text.find(|c| {
        let ends = !escaped && (c == '"' || c == '\n');
        escaped = !escaped && c == '\\';
        ends
    })?;
    text[end..].starts_with('"').then_some(end + 1)
}

/// The length up to and with the closing slash. Versions of awk disagree about a slash inside brackets.
fn regex_length(text: &str) -> Option<usize> {
    let mut escaped = false;
    let mut brackets = 0_usize;
    for (index, c) in text.char_indices() {
        let closes_nothing = text[..index].ends_with('[') || text[..index].ends_with("[^");
        match c {
            _ if escaped => {}
            '/' => return (brackets == 0).then_some(index + 1),
            '\n' => return None,
            '[' => brackets += 1,
            ']' if !closes_nothing => brackets = brackets.saturating_sub(1),
            _ => {}
        }
        escaped = !escaped && c == '\\';
    }
    None
}
