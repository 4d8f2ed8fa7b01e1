//! Rewriting a template's source before MiniJinja compiles it. No edit changes a line's number.

use std::ops::Range;

use minijinja::{
    Error, ErrorKind,
    machinery::{Span, Token, tokenize},
};

use super::{
    limits::{CHECKED_FUNCTION, COPIED_FUNCTION},
    syntax_config,
};

// MiniJinja's compiler recurses for each operator of a chain and for each `elif`. These keep it within the stack.
const MAX_TAG_TOKENS: usize = 1024;
const MAX_ELIFS: usize = 256;

/// The tokens between a `{%` and its `%}`, with their places in the source.
type Tag<'a> = [(Token<'a>, Span)];

/// The replacement of a range of the source's bytes.
struct Edit {
    range: Range<usize>,
    text: String,
}

impl Edit {
    fn insert_after(span: &Span, text: String) -> Self {
        let offset = span.end_offset as usize;
        Self { range: offset..offset, text }
    }
}

/// Makes the source read as it does in Jinja, and adds the checks of `limits`:
///
/// - A BOM is dropped, and every line ending becomes `\n`.
/// - `generation` blocks, which only tell a trainer what to score, become plain scopes.
/// - Each value that gets a name is passed through `checked` or `copied`.
pub(in crate::template) fn prepare_source(source: &str) -> Result<String, Error> {
    let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let mut prepared = String::new();
    let mut copied_up_to = 0;
    for edit in find_edits(&source)? {
        prepared.push_str(&source[copied_up_to..edit.range.start]);
        prepared.push_str(&edit.text);
        copied_up_to = edit.range.end;
    }
    prepared.push_str(&source[copied_up_to..]);
    Ok(prepared)
}

/// The edits, in the order of the source.
fn find_edits(source: &str) -> Result<Vec<Edit>, Error> {
    let mut edits = Vec::new();
    let mut tag = Vec::new();
    let mut elif_count = 0;
    // This stops at a token that cannot be read. The compiler will report that, with its line.
    for (token, span) in tokenize(source, false, syntax_config()?).map_while(Result::ok) {
        match token {
            Token::BlockStart | Token::VariableStart => tag.clear(),
            Token::TemplateData(_) | Token::VariableEnd => {}
            Token::BlockEnd => edits.extend(edits_for_tag(&tag)),
            _ => {
                if matches!(token, Token::Ident("elif")) {
                    elif_count += 1;
                }
                tag.push((token, span));
            }
        }
        if tag.len() > MAX_TAG_TOKENS || elif_count > MAX_ELIFS {
            let cause = format!("it has a tag of over {MAX_TAG_TOKENS} tokens, or over {MAX_ELIFS} elifs");
            return Err(Error::new(ErrorKind::SyntaxError, cause));
        }
    }
    Ok(edits)
}

fn edits_for_tag(tag: &Tag) -> Vec<Edit> {
    match tag {
        [(Token::Ident(keyword @ ("generation" | "endgeneration")), span)] => {
            let range = span.start_offset as usize..span.end_offset as usize;
            vec![Edit { range, text: keyword.replace("generation", "with") }]
        }
        [(Token::Ident("set"), _), middle @ .., (_, last_span)] => wrap_assigned_value(middle, last_span),
        [(Token::Ident("macro" | "call" | "with" | "for"), _), .., (_, last_span)] => {
            let names = bound_names(tag).join(",");
            if names.is_empty() {
                return Vec::new();
            }
            // This ends the tag, and opens one that checks the names. The original `%}` closes that.
            vec![Edit::insert_after(last_span, format!(" %}}{{% set _lowbeam = {CHECKED_FUNCTION}([{names}])"))]
        }
        _ => Vec::new(),
    }
}

/// Turns `set target = value` into `set target = checked((value))`. `middle` lacks the `set` and the last token.
fn wrap_assigned_value(middle: &Tag, last_span: &Span) -> Vec<Edit> {
    let target_len = middle.iter().take_while(|(token, _)| !matches!(token, Token::Assign | Token::Pipe)).count();
    // A `set` without `=` captures a block, whose value is text.
    let Some((Token::Assign, assign_span)) = middle.get(target_len) else { return Vec::new() };
    let sets_attribute = middle[..target_len].iter().any(|(token, _)| matches!(token, Token::Dot));
    let function = if sets_attribute { COPIED_FUNCTION } else { CHECKED_FUNCTION };
    vec![Edit::insert_after(assign_span, format!("{function}((")), Edit::insert_after(last_span, "))".into())]
}

/// The names that a `macro`, `call`, `with` or `for` gives to new values, and perhaps a few more.
fn bound_names<'a>(tag: &Tag<'a>) -> Vec<&'a str> {
    if !matches!(tag[0].0, Token::Ident("for")) {
        // The `not` of `not in` looks like the variable of a loop.
        return names_in_binding_position(tag).into_iter().filter(|&name| name != "not").collect();
    }
    let in_position = tag.iter().position(|(token, _)| matches!(token, Token::Ident("in")));
    let (variables, iterable) = tag.split_at(in_position.map_or(tag.len(), |position| position + 1));
    // A loop over a path such as `message.content` makes no new values.
    let is_path = iterable.iter().all(|(token, _)| match token {
        Token::Ident(word) => *word != "recursive",
        other => matches!(other, Token::Dot),
    });
    if is_path { Vec::new() } else { names_in_binding_position(variables) }
}

/// The identifiers that stand before a `,`, a `)`, a `=` or an `in`.
fn names_in_binding_position<'a>(tokens: &Tag<'a>) -> Vec<&'a str> {
    let name = |pair: &Tag<'a>| match (&pair[0].0, &pair[1].0) {
        (Token::Ident(name), Token::Comma | Token::ParenClose | Token::Assign | Token::Ident("in")) => Some(*name),
        _ => None,
    };
    tokens.windows(2).filter_map(name).collect()
}
