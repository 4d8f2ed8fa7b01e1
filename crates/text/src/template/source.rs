//! A template's text, made to read in MiniJinja as it does in Jinja, and kept from overflowing the stack.

use minijinja::{
    Error, ErrorKind, State, Value,
    machinery::{Span, Token, tokenize},
    value::{Tuple, ValueKind},
};

use super::{MAX_DEPTH, python};

/// MiniJinja's compiler recurses for each operator of a chain, and for each `elif`.
const MAX_TAG_TOKENS: usize = 1024;
const MAX_ELIFS: usize = 256;

/// The names of [`checked`] and [`copied`] in the template.
pub(super) const CHECKED: &str = "_lowbeam_checked";
pub(super) const COPIED: &str = "_lowbeam_copied";

/// Drops a BOM, reads every line ending as `\n`, turns `generation` blocks (which only tell a trainer what to score)
/// into plain scopes, and passes whatever gets a name through [`checked`] or [`copied`]. Line numbers stay.
pub(super) fn prepare(text: &str) -> Result<String, Error> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let (mut prepared, mut done) = (String::new(), 0);
    let mut edit = |start: u32, end: u32, new: &str| {
        prepared.extend([&text[done..start as usize], new]);
        done = end as usize;
    };
    let (mut tag, mut elifs) = (Vec::<(Token, Span)>::new(), 0);
    // The compiler reports a token that cannot be read, with its line.
    for (token, span) in tokenize(&text, false, python::syntax()?).map_while(Result::ok) {
        match (&token, &tag[..]) {
            (Token::BlockStart | Token::VariableStart, _) => tag.clear(),
            (Token::TemplateData(_) | Token::VariableEnd, _) => {}
            (Token::BlockEnd, [(Token::Ident(word @ ("generation" | "endgeneration")), at)]) => {
                edit(at.start_offset, at.end_offset, &word.replace("generation", "with"));
            }
            (Token::BlockEnd, [(Token::Ident("set"), _), rest @ .., (_, last)]) => {
                let is_target = |token: &Token| !matches!(token, Token::Assign | Token::Pipe);
                let (target, rest) = rest.split_at(rest.iter().take_while(|(token, _)| is_target(token)).count());
                if let [(Token::Assign, sign), ..] = rest {
                    let is_attribute = target.iter().any(|(token, _)| matches!(token, Token::Dot));
                    edit(
                        sign.end_offset,
                        sign.end_offset,
                        &format!("{}((", if is_attribute { COPIED } else { CHECKED }),
                    );
                    edit(last.end_offset, last.end_offset, "))");
                }
            }
            (Token::BlockEnd, [(Token::Ident("macro" | "call" | "with" | "for"), _), .., (_, last)]) => {
                let names = bound_names(&tag).join(",");
                if !names.is_empty() {
                    edit(last.end_offset, last.end_offset, &format!(" %}}{{% set _lowbeam = {CHECKED}([{names}])"));
                }
            }
            (Token::BlockEnd, _) => {}
            _ => {
                elifs += usize::from(matches!(token, Token::Ident("elif")));
                tag.push((token, span));
            }
        }
        if tag.len() > MAX_TAG_TOKENS || elifs > MAX_ELIFS {
            let limits = format!("it has a tag of over {MAX_TAG_TOKENS} tokens, or over {MAX_ELIFS} elifs");
            return Err(Error::new(ErrorKind::SyntaxError, limits));
        }
    }
    Ok(prepared + &text[done..])
}

/// The names that a tag gives to values, and perhaps a few more. A loop over a plain name makes no new values.
fn bound_names<'a>(tag: &[(Token<'a>, Span)]) -> Vec<&'a str> {
    let name = |pair: &[(Token<'a>, Span)]| match (&pair[0].0, &pair[1].0) {
        (Token::Ident(name), Token::Comma | Token::ParenClose | Token::Assign | Token::Ident("in")) => Some(*name),
        _ => None,
    };
    let end = tag.iter().position(|(token, _)| matches!(token, Token::Ident("in"))).map_or(tag.len(), |at| at + 1);
    let is_plain = |(token, _): &(Token, Span)| match token {
        Token::Ident(word) => *word != "recursive",
        token => matches!(token, Token::Dot),
    };
    if matches!(tag[0].0, Token::Ident("for")) {
        return tag[..end].windows(2).filter_map(name).filter(|_| !tag[end..].iter().all(is_plain)).collect();
    }
    tag.windows(2).filter_map(name).filter(|&name| name != "not").collect()
}

/// The value itself, once its depth is checked and its size paid for. Comparing, printing and dropping all recurse.
pub(super) fn checked(state: &State, value: &Value) -> Result<Value, Error> {
    copied(state, value).map(|_| value.clone())
}

/// A copy made of plain lists and maps. Only a namespace carries values from one turn of a loop to the next, and
/// holding copies it can form neither a cycle nor an ever longer chain of lazy views.
pub(super) fn copied(state: &State, value: &Value) -> Result<Value, Error> {
    copy(state, value, 0)
}

fn copy(state: &State, value: &Value, depth: usize) -> Result<Value, Error> {
    state.consume_fuel(1)?;
    if depth > MAX_DEPTH {
        return Err(python::invalid(format!("a value nests over {MAX_DEPTH} levels deep")));
    }
    let inner = |value: &Value| copy(state, value, depth + 1);
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let items = value.try_iter()?.map(|item| inner(&item)).collect::<Result<Vec<_>, _>>()?;
            Ok(if value.is_tuple() { Tuple::from(items).into() } else { items.into() })
        }
        ValueKind::Map => {
            let pairs = value.try_iter()?.map(|key| Ok((inner(&key)?, inner(&value.get_item(&key)?)?)));
            Ok(Value::from_pairs(pairs.collect::<Result<Vec<_>, Error>>()?))
        }
        _ => Ok(value.clone()),
    }
}
