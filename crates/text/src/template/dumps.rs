//! Values as text, the way Python writes them: `str`, `repr` and `json.dumps`.

use std::{fmt::Write, sync::LazyLock};

use fancy_regex::Regex;
use minijinja::{Error, State, Value, value::ValueKind};

use super::{
    MAX_DEPTH, UNPARSED_ARGUMENTS,
    marks::{self, MARK},
    python::invalid,
};

#[derive(Clone, Default)]
pub(super) struct JsonStyle {
    pub ensure_ascii: bool,
    pub indent: Option<String>,
    /// Between items, and after a key.
    pub separators: Option<(String, String)>,
    pub sort_keys: bool,
}

/// Python's `str`.
pub(super) fn text(state: &State, value: &Value) -> Result<String, Error> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None if value.is_undefined() => Ok(String::new()),
        None => Writer { state, json: None, out: String::new() }.finish(value),
    }
}

pub(super) fn json(state: &State, value: &Value, style: &JsonStyle) -> Result<String, Error> {
    Writer { state, json: Some(style), out: String::new() }.finish(value)
}

struct Writer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    /// `None` writes Python's `repr`.
    json: Option<&'a JsonStyle>,
    out: String,
}

impl Writer<'_, '_, '_> {
    fn finish(mut self, value: &Value) -> Result<String, Error> {
        self.value(value, 0)?;
        Ok(self.out)
    }

    /// Pays as it goes: a small value can hold one list many times over.
    fn write(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel(((self.out.len() + text.len()) / 64 - self.out.len() / 64) as u64)?;
        self.out.push_str(text);
        Ok(())
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!("a value nests over {MAX_DEPTH} levels deep")));
        }
        let text = match (value.kind(), self.json) {
            (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, _) => return self.container(value, depth),
            (ValueKind::String, Some(style)) => json_string(value.as_str().unwrap_or_default(), style.ensure_ascii),
            (ValueKind::String, None) => python_string(value.as_str().unwrap_or_default()),
            (ValueKind::Number, json) if !value.is_integer() => float(f64::try_from(value.clone())?, json.is_some()),
            (ValueKind::None, Some(_)) => "null".into(),
            (ValueKind::Bool, Some(_)) => value.is_true().to_string(),
            (ValueKind::Undefined, None) => "Undefined".into(),
            (ValueKind::Number, _) | (_, None) => value.to_string(),
            (kind, Some(_)) => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
        };
        self.write(&text)
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        if is_map
            && value.len() == Some(1)
            && let Some(text) = value.get_attr(UNPARSED_ARGUMENTS)?.as_str()
        {
            return self.write(text);
        }
        let is_tuple = value.is_tuple() && self.json.is_none();
        let indent = self.json.and_then(|style| style.indent.as_deref());
        let (comma, colon) = match self.json.and_then(|style| style.separators.as_ref()) {
            Some((comma, colon)) => (comma.as_str(), colon.as_str()),
            None => (if indent.is_some() { "," } else { ", " }, ": "),
        };
        let mut items: Box<dyn Iterator<Item = Value>> = Box::new(value.try_iter()?);
        if is_map && self.json.is_some_and(|style| style.sort_keys) {
            let mut keys: Vec<Value> = items.collect();
            keys.sort_by_cached_key(marks::unmark_value);
            items = Box::new(keys.into_iter());
        }
        let brackets = if is_map {
            "{}"
        } else if is_tuple {
            "()"
        } else {
            "[]"
        };
        self.write(&brackets[..1])?;
        let mut count = 0;
        for item in items {
            self.write(if count > 0 { comma } else { "" })?;
            self.new_line(indent, depth + 1)?;
            count += 1;
            if !is_map {
                self.value(&item, depth + 1)?;
                continue;
            }
            match self.json {
                Some(style) if item.as_str().is_none() => self.value(&json(self.state, &item, style)?.into(), 0)?,
                _ => self.value(&item, depth + 1)?,
            }
            self.write(colon)?;
            self.value(&value.get_item(&item)?, depth + 1)?;
        }
        self.new_line(indent.filter(|_| count > 0), depth)?;
        self.write(if is_tuple && count == 1 { ",)" } else { &brackets[1..] })
    }

    fn new_line(&mut self, indent: Option<&str>, depth: usize) -> Result<(), Error> {
        let Some(indent) = indent else { return Ok(()) };
        self.write("\n")?;
        (0..depth).try_for_each(|_| self.write(indent))
    }
}

/// The shortest digits that read back the same, with an exponent below 1e-4 and from 1e16.
fn float(number: f64, is_json: bool) -> String {
    let digits = format!("{number:?}");
    match (digits.split_once('e'), is_json) {
        (Some((mantissa, exponent)), _) => format!("{mantissa}e{:+03}", exponent.parse::<i32>().unwrap_or_default()),
        (None, true) => digits.replace("inf", "Infinity"),
        (None, false) => digits.replace("NaN", "nan"),
    }
}

fn json_string(text: &str, ensure_ascii: bool) -> String {
    let mut out = String::new();
    for c in serde_json::Value::from(text).to_string().chars() {
        if ensure_ascii && c > '~' && c != MARK {
            c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04x}"));
        } else {
            out.push(c);
        }
    }
    out
}

fn python_string(text: &str) -> String {
    static UNPRINTABLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[\p{C}\p{Z}]").expect("a valid pattern"));
    let is_printable = |c: char| {
        matches!(c, ' '..='~' | MARK) || !UNPRINTABLE.is_match(&*c.encode_utf8(&mut [0; 4])).unwrap_or_default()
    };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for c in text.chars() {
        _ = match (c, u32::from(c)) {
            ('\\' | '\n' | '\r' | '\t', _) => write!(out, "{}", c.escape_default()),
            _ if c == quote => write!(out, "\\{c}"),
            _ if is_printable(c) => out.write_char(c),
            (_, code @ ..=0xff) => write!(out, "\\x{code:02x}"),
            (_, code @ ..=0xffff) => write!(out, "\\u{code:04x}"),
            (_, code) => write!(out, "\\U{code:08x}"),
        };
    }
    out.push(quote);
    out
}
