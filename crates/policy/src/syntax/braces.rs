//! Brace expansion. It is done here and never left to the shell: braces that remain are printed quoted.

use std::ops::Range;

use super::{
    Piece, Word,
    parser::{ParseResult, Totals, unreadable},
};

/// What each resulting word is charged beyond its text, which bounds their number.
const WORD_BYTES: usize = 32;

/// One unquoted character, which may be brace syntax, or a whole piece that cannot be.
#[derive(Clone, Copy)]
enum Atom<'a> {
    Bare(char),
    Other(&'a Piece),
}

pub fn expand(word: Word, totals: &mut Totals, mut emit: impl FnMut(Word, &mut Totals)) -> ParseResult<()> {
    let has = |text: &str| word.pieces.iter().filter_map(Piece::bare).any(|bare| bare.contains(text));
    if !(has("{") && (has(",") || has(".."))) {
        emit(word, totals);
        return Ok(());
    }
    // Copying a substitution would double the script at each level of nesting.
    if !word.pieces.iter().all(|piece| piece.text().is_some() || piece.is_plain_variable()) {
        return unreadable("one word has both braces and a substitution");
    }
    let mut atoms = Vec::new();
    for piece in &word.pieces {
        match piece.bare() {
            Some(text) => atoms.extend(text.chars().map(Atom::Bare)),
            None => atoms.push(Atom::Other(piece)),
        }
    }
    let mut waiting = vec![atoms];
    while let Some(atoms) = waiting.pop() {
        match first_group(&atoms, totals)? {
            None if atoms.is_empty() => {}
            None => emit(assemble(&atoms), totals),
            Some((group, choices)) => {
                totals.has_dropped_syntax = true;
                for choice in choices.iter().rev() {
                    let expanded = [&atoms[..group.start], choice, &atoms[group.end..]].concat();
                    totals.count_brace_bytes(expanded.iter().map(size).sum::<usize>() + WORD_BYTES)?;
                    waiting.push(expanded);
                }
            }
        }
    }
    Ok(())
}

fn size(atom: &Atom<'_>) -> usize {
    match atom {
        Atom::Bare(_) => 1,
        Atom::Other(piece) => piece.text().map_or(WORD_BYTES, str::len),
    }
}

fn assemble(atoms: &[Atom<'_>]) -> Word {
    let mut word = Word::default();
    for atom in atoms {
        match atom {
            Atom::Bare(c) => word.push_bare(c.encode_utf8(&mut [0; 4])),
            Atom::Other(piece) => word.pieces.push((*piece).clone()),
        }
    }
    word
}

type Choices<'a> = Vec<Vec<Atom<'a>>>;

/// The leftmost pair of braces that expands, and what it expands to.
fn first_group<'a>(atoms: &[Atom<'a>], totals: &mut Totals) -> ParseResult<Option<(Range<usize>, Choices<'a>)>> {
    for start in (0..atoms.len()).filter(|index| matches!(atoms[*index], Atom::Bare('{'))) {
        let inside = &atoms[start + 1..];
        let mut choices = Vec::new();
        let mut depth = 0;
        let mut choice_start = 0;
        for (index, atom) in inside.iter().enumerate() {
            match atom {
                Atom::Bare('{') => depth += 1,
                Atom::Bare('}') if depth > 0 => depth -= 1,
                Atom::Bare(sign @ (',' | '}')) if depth == 0 => {
                    choices.push(inside[choice_start..index].to_vec());
                    choice_start = index + 1;
                    if *sign == ',' {
                        continue;
                    }
                    let choices = if choices.len() > 1 { Some(choices) } else { sequence(&inside[..index], totals)? };
                    if let Some(choices) = choices {
                        return Ok(Some((start..start + index + 2, choices)));
                    }
                    break;
                }
                Atom::Bare(_) | Atom::Other(_) => {}
            }
        }
        totals.count_brace_bytes(inside.len())?;
    }
    Ok(None)
}

/// `1..5`, `01..10`, `a..e` or `0..10..2`.
fn sequence<'a>(atoms: &[Atom<'a>], totals: &mut Totals) -> ParseResult<Option<Choices<'a>>> {
    let word = assemble(atoms);
    let [Piece::Bare(text)] = &word.pieces[..] else { return Ok(None) };
    let (first, last, step) = match text.split("..").collect::<Vec<_>>()[..] {
        [first, last] => (first, last, Ok(1)),
        [first, last, step] => (first, last, step.parse::<i32>()),
        _ => return Ok(None),
    };
    let letter = |text: &str| text.parse::<char>().ok().filter(char::is_ascii_alphabetic).map(|c| c as i32);
    let letters = letter(first).zip(letter(last));
    let numbers = first.parse().ok().zip(last.parse().ok());
    let Some((from, to)) = letters.or(numbers) else { return Ok(None) };
    let Ok(step) = step else { return Ok(None) };
    let is_padded = |text: &str| text.trim_start_matches('-').strip_prefix('0').is_some_and(|rest| !rest.is_empty());
    let width = if is_padded(first) || is_padded(last) { first.len().max(last.len()) } else { 0 };
    let mut choices = Vec::new();
    let stride = step.unsigned_abs().max(1) as usize;
    for distance in (0..=i64::from(from.abs_diff(to))).step_by(stride) {
        totals.count_brace_bytes(width + 1)?;
        let value = i64::from(from) + if from <= to { distance } else { -distance };
        let text = match letters.and(u8::try_from(value).ok()) {
            Some(byte) if byte.is_ascii_alphabetic() => char::from(byte).to_string(),
            Some(_) => return unreadable("a range of letters includes punctuation"),
            None if width > WORD_BYTES => return unreadable("a range has very long numbers"),
            None => format!("{value:0width$}"),
        };
        choices.push(text.chars().map(Atom::Bare).collect());
    }
    Ok(Some(choices))
}
