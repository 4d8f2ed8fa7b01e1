//! What transformers adds to Jinja, and the places where Python behaves unlike MiniJinja.

use std::{collections::BTreeMap, fmt::Write};

use minijinja::{
    AutoEscape, Environment, Error, ErrorKind, State, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, ValueKind, from_args},
};

use super::{
    dumps::{self, JsonStyle},
    marks, source,
};

/// Nested macro calls, loops and blocks; a macro call counts as about five.
const MAX_RECURSION: usize = 500;
const MAX_INDENT: i64 = 256;

pub(super) fn syntax() -> Result<SyntaxConfig, Error> {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()
}

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(syntax()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_recursion_limit(MAX_RECURSION);
    add_deadline(&mut environment, crate::Deadline::default());
    environment.set_unknown_method_callback(method);
    environment.remove_global("debug");
    environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
        Err(invalid(message).with_source(Raised))
    });
    environment.add_function(source::CHECKED, source::checked);
    environment.add_function(source::COPIED, source::copied);
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", |state: &State, value: &Value| dumps::text(state, value));
    environment.add_filter("trim", |state: &State, value: &Value, chars: Option<&str>| {
        Ok::<_, Error>(strip(&dumps::text(state, value)?, "strip", chars).to_owned())
    });
    environment.add_filter("replace", |state: &State, value: &Value, old: &Value, new: &Value, count: Option<i64>| {
        replace(state, &dumps::text(state, value)?, &dumps::text(state, old)?, &dumps::text(state, new)?, count)
    });
    environment.add_filter("dictsort", dictsort);
    for name in ["length", "count"] {
        environment.add_filter(
            name,
            |value: &Value| {
                if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
            },
        );
    }
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
    });
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    Ok(environment)
}

/// Adds `strftime_now`, stopped at the present local time so that every rendering of one prompt agrees.
pub(super) fn add_clock(environment: &mut Environment) {
    let now = chrono::Local::now().naive_local();
    environment.add_function("strftime_now", move |format: &str| {
        let mut text = String::new();
        write!(text, "{}", now.format(format)).map_err(|_| invalid(format!("strftime_now cannot write {format:?}")))?;
        Ok::<_, Error>(text)
    });
}

/// The source of an error that the template raised on purpose.
#[derive(Debug, thiserror::Error)]
#[error("raise_exception")]
struct Raised;

pub(super) fn is_raised(error: &Error) -> bool {
    std::error::Error::source(error).is_some_and(|source| source.is::<Raised>())
}

pub(super) fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// transformers' own `tojson`, whose first argument is `ensure_ascii`.
fn tojson(
    state: &State,
    value: &Value,
    ascii: Option<Value>,
    indent: Option<Value>,
    named: Kwargs,
) -> Result<String, Error> {
    let argument = |name| named.get::<Option<Value>>(name);
    let indent = match indent.or(argument("indent")?) {
        Some(indent) => Some(match (indent.as_str(), indent.as_i64()) {
            (Some(text), _) => text.to_owned(),
            (_, Some(spaces @ ..=MAX_INDENT)) => " ".repeat(spaces.max(0) as usize),
            _ => return Err(invalid(format!("tojson's indent must be text or at most {MAX_INDENT}"))),
        }),
        None => None,
    };
    let separator = |pair: &Value, index| dumps::text(state, &pair.get_item_by_index(index)?);
    let separators = argument("separators")?.map(|pair| Ok::<_, Error>((separator(&pair, 0)?, separator(&pair, 1)?)));
    let style = JsonStyle {
        ensure_ascii: ascii.or(argument("ensure_ascii")?).is_some_and(|flag| flag.is_true()),
        indent,
        separators: separators.transpose()?,
        sort_keys: argument("sort_keys")?.is_some_and(|flag| flag.is_true()),
    };
    named.assert_all_used()?;
    dumps::json(state, value, &style)
}

/// The built-in filter, in the order that the keys have without their marks.
fn dictsort(state: &State, map: &Value, named: Kwargs) -> Result<Vec<Value>, Error> {
    let (mut bare, mut keys) = (Vec::new(), BTreeMap::new());
    for key in map.try_iter()? {
        state.consume_fuel(1 + key.as_str().map_or(0, str::len) as u64 / 64)?;
        bare.push((marks::unmark_value(&key), map.get_item(&key)?));
        keys.insert(marks::unmark_value(&key), key);
    }
    let restore = |pair: Value| {
        let key = keys.get(&pair.get_item_by_index(0)?).cloned().unwrap_or_default();
        Ok((key, pair.get_item_by_index(1)?).into())
    };
    minijinja::filters::dictsort(&Value::from_pairs(bare), named)?.try_iter()?.map(restore).collect()
}

/// Python's methods. Those of strings that search or cut are ours, since they must look past marks.
fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    use minijinja_contrib::pycompat::unknown_method_callback as pycompat;
    let Some(text) = value.as_str() else { return pycompat(state, value, name, args) };
    state.consume_fuel(text.len() as u64 / 64)?;
    match name {
        "strip" | "lstrip" | "rstrip" => {
            let (chars,) = from_args(args)?;
            Ok(strip(text, name, chars).into())
        }
        "replace" => {
            let (old, new, count) = from_args(args)?;
            replace(state, text, old, new, count).map(Value::from)
        }
        "split" | "rsplit" => {
            let (separator, most, named): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
            let most = most.or(named.get("maxsplit")?);
            match separator.or(named.get("sep")?) {
                Some("") => Err(invalid("split needs a separator that is not empty".into())),
                None if name == "split" => pycompat(state, value, name, &[().into(), most.unwrap_or(-1).into()]),
                None => Err(invalid("rsplit needs a separator".into())),
                Some(separator) => Ok(split(state, text, separator, most, name == "rsplit")?.into_iter().collect()),
            }
        }
        "removeprefix" | "removesuffix" => {
            let (affix,): (&str,) = from_args(args)?;
            let mut found = marks::find_all(text, affix);
            let rest = match name {
                "removeprefix" => found.next().filter(|at| at.start == 0).map(|at| &text[at.end..]),
                _ => text.strip_suffix(affix).map(|rest| rest.trim_end_matches(marks::MARK)),
            };
            Ok(rest.unwrap_or(text).into())
        }
        "format" => {
            // Pay first for the widths in its fields, and for an argument in each.
            let fields = text.split('{').skip(1).map(|rest| rest.split('}').next().unwrap_or_default());
            let longest = dumps::text(state, &args.into())?.len() as u64;
            for field in fields {
                let widths = field.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
                state.consume_fuel(widths.fold(longest, u64::saturating_add) / 64)?;
            }
            pycompat(state, value, name, args)
        }
        "startswith" | "endswith" | "count" => pycompat(state, &marks::unmark_value(value), name, args),
        _ => pycompat(state, value, name, args),
    }
}

fn strip<'a>(text: &'a str, side: &str, chars: Option<&str>) -> &'a str {
    // Python counts the four ASCII separators as white space too.
    let goes = |c: char| chars.map_or(c.is_whitespace() || ('\x1c'..='\x1f').contains(&c), |chars| chars.contains(c));
    match side {
        "lstrip" => text.trim_start_matches(goes),
        "rstrip" => text.trim_end_matches(goes),
        _ => text.trim_matches(goes),
    }
}

/// Cuts at the first `most` separators, or the last; at all of them if `most` is negative or absent.
fn split<'a>(state: &State, text: &'a str, at: &'a str, most: Option<i64>, last: bool) -> Result<Vec<&'a str>, Error> {
    let most = most.and_then(|most| usize::try_from(most).ok()).unwrap_or(usize::MAX);
    // A piece takes about half a unit's bytes, so pay before there are many.
    state.consume_fuel(text.matches(at).count() as u64 / 2)?;
    let found: Vec<_> = marks::find_all(text, at).collect();
    let skip = if last { found.len().saturating_sub(most) } else { 0 };
    let (mut pieces, mut done) = (Vec::new(), 0);
    for cut in found.into_iter().skip(skip).take(most) {
        pieces.push(&text[done..cut.start]);
        done = cut.end;
    }
    pieces.push(&text[done..]);
    Ok(pieces)
}

fn replace(state: &State, text: &str, old: &str, new: &str, count: Option<i64>) -> Result<String, Error> {
    let pieces = split(state, text, old, count, false)?;
    state.consume_fuel((pieces.len() as u64).saturating_mul(new.len() as u64) / 64)?;
    Ok(pieces.join(new))
}

/// Values print as Python prints them, and each is a chance to stop. A template that prints nothing runs out of fuel.
pub fn add_deadline(environment: &mut Environment, deadline: crate::Deadline) {
    environment.set_formatter(move |out, state, value| {
        deadline.check().map_err(|error| Error::new(minijinja::ErrorKind::InvalidOperation, error.to_string()))?;
        Ok(out.write_str(&dumps::text(state, value)?)?)
    });
}
