//! Finds the LaTeX in a text, and takes it out while the Markdown is parsed. Otherwise a formula's `_` and `*` would be
//! emphasis, its `|` would divide a table, and a line with only `=` would make a heading.

use super::{ends_in_escape, escape, mathml, parse};
use pulldown_cmark::{Event, Tag, TagEnd};
use std::time::Instant;

/// A formula's number stands between two of these in its place. Unicode keeps the character for such private uses.
const MARK: char = '\u{fdd0}';

/// Each opening delimiter with its closing one, and whether the formula has a line to itself.
const DELIMITERS: [(&str, &str, bool); 4] =
    [("$$", "$$", true), (r"\[", r"\]", true), (r"\(", r"\)", false), ("$", "$", false)];

pub struct Formula {
    /// The formula as it was written, with its delimiters.
    source: String,
    latex: String,
    is_display: bool,
}

impl Formula {
    /// A formula that is wrong or past a limit is shown as it was written.
    pub fn to_html(&self, deadline: Instant) -> String {
        mathml::typeset(&self.latex, self.is_display, deadline)
            .unwrap_or_else(|| format!("<span class=\"verbatim\">{}</span>", escape(&self.source)))
    }
}

pub enum Piece<'a> {
    Text(&'a str),
    Formula(Formula),
}

/// The formulas of a text, by their numbers. Each is given out once, so a text cannot multiply them by forging marks.
pub struct Formulas(Vec<Option<Formula>>);

impl Formulas {
    /// Returns the text with a mark in the place of each formula.
    pub fn take_out(text: &str, deadline: Instant) -> (String, Self) {
        let text = text.replace(MARK, "\u{fffd}");
        let mut formulas = Vec::new();
        let mut marked = String::new();
        let mut copied = 0;
        for start in possible_starts(&text) {
            if start >= copied
                && Instant::now() < deadline
                && let Some(formula) = read_formula(&text[..start], &text[start..])
            {
                marked += &format!("{}{MARK}{}{MARK}", &text[copied..start], formulas.len());
                copied = start + formula.source.len();
                formulas.push(Some(formula));
            }
        }
        (marked + &text[copied..], Self(formulas))
    }

    /// Divides a part of the marked text at its formulas.
    pub fn split<'a>(&mut self, text: &'a str) -> Vec<Piece<'a>> {
        let to_piece = |(index, part): (usize, &'a str)| {
            let number = part.parse::<usize>().ok().filter(|_| index % 2 == 1);
            let formula = number.and_then(|number| self.0.get_mut(number)?.take());
            formula.map_or(Piece::Text(part), Piece::Formula)
        };
        text.split(MARK).enumerate().map(to_piece).collect()
    }

    /// A part of the marked text as it was written. This is for formulas that have turned out to stand in code.
    pub fn put_back(&mut self, text: &str) -> String {
        let mut original = String::new();
        for piece in self.split(text) {
            match piece {
                Piece::Text(text) => original += text,
                Piece::Formula(formula) => original += &formula.source,
            }
        }
        original
    }
}

/// The offsets of each `$`, `\(` and `\[` that is in prose, and not itself escaped.
fn possible_starts(text: &str) -> Vec<usize> {
    let mut starts = Vec::new();
    let mut is_in_code = false;
    for (event, range) in parse(text) {
        match event {
            Event::Start(Tag::CodeBlock(_)) => is_in_code = true,
            Event::End(TagEnd::CodeBlock) => is_in_code = false,
            Event::Text(_) if !is_in_code => {
                for (offset, sign) in text[range.clone()].match_indices(['$', '(', '[']) {
                    let offset = range.start + offset;
                    match (sign, ends_in_escape(&text[..offset])) {
                        ("$", false) => starts.push(offset),
                        ("(" | "[", true) => starts.push(offset - 1),
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    starts
}

/// The formula with which `text` begins, if it does.
fn read_formula(before: &str, text: &str) -> Option<Formula> {
    let (opening, closing, is_display) = DELIMITERS.into_iter().find(|(opening, ..)| text.starts_with(opening))?;
    let rest = &text[opening.len()..];
    let window = &rest[..rest.floor_char_boundary(mathml::MAX_FORMULA_BYTES + closing.len())];
    let (length, _) = window.match_indices(closing).find(|&(offset, _)| !ends_in_escape(&rest[..offset]))?;
    let latex = &rest[..length];
    // Only a formula whose delimiter ends its line may have empty lines.
    let leaves_paragraph = latex.contains("\n\n") && !(is_display && latex.starts_with('\n'));
    if latex.trim().is_empty() || latex.contains('`') || leaves_paragraph {
        return None;
    }
    if opening == "$" && !is_inline_formula(before, latex, &rest[length + closing.len()..]) {
        return None;
    }
    // These are escaped brackets, as in `\[1\]` or `\[see above\]`.
    let is_prose = |character: char| character.is_alphanumeric() || character == ' ';
    if opening == r"\[" && !latex.starts_with(' ') && latex.replace(r"\\", "").chars().all(is_prose) {
        return None;
    }
    // The later lines of a formula in a quote begin with the quote's marks, as the line of its closing delimiter does.
    let is_quoted = latex.rsplit_once('\n').is_some_and(|(_, last)| last.trim_start().starts_with('>'));
    let latex = if is_quoted { without_quote_marks(latex) } else { latex.to_owned() };
    Some(Formula { source: text[..opening.len() + length + closing.len()].to_owned(), latex, is_display })
}

fn without_quote_marks(latex: &str) -> String {
    latex.lines().map(|line| line.trim_start_matches([' ', '>'])).collect::<Vec<_>>().join("\n")
}

/// Tells a formula between single dollars from two prices, or from two variables of a shell.
fn is_inline_formula(before: &str, latex: &str, after: &str) -> bool {
    let is_digit = |character: char| character.is_ascii_digit();
    if latex.contains('\n') || before.ends_with('$') || after.starts_with(is_digit) {
        return false;
    }
    match (latex.starts_with(' '), latex.ends_with(' ')) {
        // These are not formulas: `$HOME/$USER`, `$a=$b`, `price ($) and tax ($)`.
        (false, false) => {
            let joins_variables = latex.ends_with(['/', ':', '.', ',', '=', '-', '_', '"', '\'', '(', '[', '{', '}'])
                && after.starts_with(|next: char| next.is_ascii_alphabetic() || "{(_".contains(next))
                && !latex.contains(['\\', '^']);
            !joins_variables && !latex.starts_with([')', ',', '/', '"'])
        }
        // Many models write `$ x^2 $`. These are not formulas: `5 $ or 6 $`, `$ make all $`, `| $ | $ |`.
        (true, true) => {
            let is_price = before.trim_end_matches(' ').ends_with(is_digit);
            let has_word = latex.as_bytes().windows(3).any(|letters| letters.iter().all(u8::is_ascii_alphabetic));
            latex.contains(['\\', '^']) || (latex.contains(char::is_alphanumeric) && !is_price && !has_word)
        }
        _ => false,
    }
}
