//! Python's methods on a template's values.
//!
//! Most come from MiniJinja's `pycompat`. The string methods that search or cut are here, since they must look past
//! taint marks and pay for their work.

use minijinja::{
    Error, State, Value,
    value::{Kwargs, from_args},
};
use minijinja_contrib::pycompat::unknown_method_callback as pycompat;

use super::{dumps, invalid, limits::pay_for_bytes};
use crate::template::taint;

/// The ends of a string that [`strip`] works on.
#[derive(Clone, Copy)]
pub(super) enum Sides {
    Left,
    Right,
    Both,
}

/// The end of a string from which a limited number of splits is counted.
#[derive(Clone, Copy, PartialEq)]
enum SplitFrom {
    Left,
    Right,
}

/// Calls the method `name` of `value`.
pub(super) fn call(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let Some(text) = value.as_str() else { return pycompat(state, value, name, args) };
    pay_for_bytes(state, text.len() as u64)?;
    let strip_sides = |sides| -> Result<Value, Error> {
        let (chars,) = from_args(args)?;
        Ok(strip(text, sides, chars).into())
    };
    match name {
        "strip" => strip_sides(Sides::Both),
        "lstrip" => strip_sides(Sides::Left),
        "rstrip" => strip_sides(Sides::Right),
        "replace" => {
            let (old, new, count) = from_args(args)?;
            replace(state, text, old, new, count).map(Value::from)
        }
        "split" => call_split(state, value, args, SplitFrom::Left),
        "rsplit" => call_split(state, value, args, SplitFrom::Right),
        "removeprefix" => {
            let (prefix,) = from_args(args)?;
            Ok(remove_prefix(text, prefix).into())
        }
        "removesuffix" => {
            let (suffix,) = from_args(args)?;
            Ok(remove_suffix(text, suffix).into())
        }
        "format" => {
            pay_for_format(state, text, args)?;
            pycompat(state, value, name, args)
        }
        "startswith" | "endswith" | "count" => pycompat(state, &taint::unmarked(value), name, args),
        _ => pycompat(state, value, name, args),
    }
}

/// Removes any of `chars`, or by default white space.
pub(super) fn strip<'a>(text: &'a str, sides: Sides, chars: Option<&str>) -> &'a str {
    let is_stripped = |c: char| match chars {
        Some(chars) => chars.contains(c),
        // Python counts the four ASCII separators as white space too.
        None => c.is_whitespace() || ('\x1c'..='\x1f').contains(&c),
    };
    match sides {
        Sides::Left => text.trim_start_matches(is_stripped),
        Sides::Right => text.trim_end_matches(is_stripped),
        Sides::Both => text.trim_matches(is_stripped),
    }
}

/// Replaces the first `count` occurrences, or all if `count` is negative or absent.
pub(super) fn replace(state: &State, text: &str, old: &str, new: &str, count: Option<i64>) -> Result<String, Error> {
    let pieces = split(state, text, old, count, SplitFrom::Left)?;
    pay_for_bytes(state, (pieces.len() as u64).saturating_mul(new.len() as u64))?;
    Ok(pieces.join(new))
}

/// `split` or `rsplit` of the string `value`, with the arguments `sep` and `maxsplit`.
fn call_split(state: &mut State, value: &Value, args: &[Value], from: SplitFrom) -> Result<Value, Error> {
    let (separator, max_splits, kwargs): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
    let max_splits = max_splits.or(kwargs.get("maxsplit")?);
    match separator.or(kwargs.get("sep")?) {
        Some("") => Err(invalid("split needs a separator that is not empty".into())),
        Some(separator) => {
            let text = value.as_str().unwrap_or_default();
            Ok(split(state, text, separator, max_splits, from)?.into_iter().collect())
        }
        None if from == SplitFrom::Right => Err(invalid("rsplit needs a separator".into())),
        // This splits at white space, which marks do not affect.
        None => pycompat(state, value, "split", &[().into(), max_splits.unwrap_or(-1).into()]),
    }
}

/// Cuts at `max_splits` separators, or at all of them if that is negative or absent.
fn split<'a>(
    state: &State,
    text: &'a str,
    separator: &str,
    max_splits: Option<i64>,
    from: SplitFrom,
) -> Result<Vec<&'a str>, Error> {
    let max_splits = max_splits.and_then(|count| usize::try_from(count).ok()).unwrap_or(usize::MAX);
    // A piece takes about half of the bytes that a unit of fuel stands for. Pay before there are many.
    state.consume_fuel(text.matches(separator).count() as u64 / 2)?;
    let separators = taint::find_ignoring_marks(text, separator);
    let skipped = match from {
        SplitFrom::Left => 0,
        SplitFrom::Right => separators.len().saturating_sub(max_splits),
    };
    let mut pieces = Vec::new();
    let mut piece_start = 0;
    for separator in separators.into_iter().skip(skipped).take(max_splits) {
        pieces.push(&text[piece_start..separator.start]);
        piece_start = separator.end;
    }
    pieces.push(&text[piece_start..]);
    Ok(pieces)
}

fn remove_prefix<'a>(text: &'a str, prefix: &str) -> &'a str {
    match taint::find_ignoring_marks(text, prefix).first() {
        Some(found) if found.start == 0 => &text[found.end..],
        _ => text,
    }
}

fn remove_suffix<'a>(text: &'a str, suffix: &str) -> &'a str {
    match text.strip_suffix(suffix) {
        // The mark of the suffix's first character goes with it.
        Some(rest) => rest.trim_end_matches(taint::MARK),
        None => text,
    }
}

/// Pays for the longest text that `format` could make: in each field, all arguments and every width that it names.
fn pay_for_format(state: &State, format: &str, args: &[Value]) -> Result<(), Error> {
    let argument_bytes = dumps::to_str(state, &args.into())?.len() as u64;
    for after_brace in format.split('{').skip(1) {
        let field = after_brace.split('}').next().unwrap_or_default();
        let widths = field.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
        pay_for_bytes(state, widths.fold(argument_bytes, u64::saturating_add))?;
    }
    Ok(())
}
