//! Values as text, the way Python writes them: `str`, `repr` and `json.dumps`.

use std::sync::LazyLock;

use fancy_regex::Regex;
use minijinja::{Error, State, Value, value::ValueKind};

use super::{
    invalid,
    limits::{self, BYTES_PER_FUEL},
};
use crate::{
    syntax::UNPARSED_ARGUMENTS,
    template::taint::{self, MARK},
};

/// The arguments of `json.dumps`.
#[derive(Default)]
pub(super) struct JsonStyle {
    pub ensure_ascii: bool,
    /// One level of indentation. Without it, everything is on one line.
    pub indent: Option<String>,
    pub separators: Option<Separators>,
    pub sort_keys: bool,
}

pub(super) struct Separators {
    /// What stands between two items.
    pub item: String,
    /// What stands between a key and its value.
    pub key: String,
}

/// Python's `str`.
pub(super) fn to_str(state: &State, value: &Value) -> Result<String, Error> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None if value.is_undefined() => Ok(String::new()),
        None => dump(state, value, Notation::Repr),
    }
}

/// Python's `json.dumps`.
pub(super) fn to_json(state: &State, value: &Value, style: &JsonStyle) -> Result<String, Error> {
    dump(state, value, Notation::Json(style))
}

fn dump(state: &State, value: &Value, notation: Notation) -> Result<String, Error> {
    let mut dumper = Dumper { state, notation, out: String::new() };
    dumper.write_value(value, 0)?;
    Ok(dumper.out)
}

#[derive(Clone, Copy)]
enum Notation<'a> {
    /// Python's `repr`.
    Repr,
    Json(&'a JsonStyle),
}

impl<'a> Notation<'a> {
    fn indent(self) -> Option<&'a str> {
        match self {
            Self::Repr => None,
            Self::Json(style) => style.indent.as_deref(),
        }
    }

    fn item_separator(self) -> &'a str {
        match self {
            Self::Json(JsonStyle { separators: Some(separators), .. }) => &separators.item,
            Self::Json(JsonStyle { indent: Some(_), .. }) => ",",
            _ => ", ",
        }
    }

    fn key_separator(self) -> &'a str {
        match self {
            Self::Json(JsonStyle { separators: Some(separators), .. }) => &separators.key,
            _ => ": ",
        }
    }
}

struct Dumper<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    notation: Notation<'a>,
    out: String,
}

impl Dumper<'_, '_, '_> {
    /// Pays as it goes, since a small value can hold one list many times over.
    fn write(&mut self, text: &str) -> Result<(), Error> {
        let paid = self.out.len() as u64 / BYTES_PER_FUEL;
        let due = (self.out.len() + text.len()) as u64 / BYTES_PER_FUEL;
        self.state.consume_fuel(due - paid)?;
        self.out.push_str(text);
        Ok(())
    }

    fn write_value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        limits::check_depth(depth)?;
        match (value.kind(), self.notation) {
            (ValueKind::Map, _) => self.write_map(value, depth),
            (ValueKind::Seq | ValueKind::Iterable, _) => self.write_list(value, depth),
            (_, Notation::Repr) => self.write(&scalar_repr(value)?),
            (_, Notation::Json(style)) => self.write(&scalar_json(value, style)?),
        }
    }

    fn write_list(&mut self, list: &Value, depth: usize) -> Result<(), Error> {
        let is_tuple = list.is_tuple() && matches!(self.notation, Notation::Repr);
        let items = list.try_iter()?;
        self.write(if is_tuple { "(" } else { "[" })?;
        let count = self.write_items(items, depth, |dumper, item| dumper.write_value(item, depth + 1))?;
        if is_tuple && count == 1 {
            self.write(",")?;
        }
        self.write(if is_tuple { ")" } else { "]" })
    }

    fn write_map(&mut self, map: &Value, depth: usize) -> Result<(), Error> {
        if map.len() == Some(1)
            && let Some(text) = map.get_attr(UNPARSED_ARGUMENTS)?.as_str()
        {
            return self.write(text);
        }
        let mut keys: Vec<Value> = map.try_iter()?.collect();
        if matches!(self.notation, Notation::Json(style) if style.sort_keys) {
            keys.sort_by_cached_key(taint::unmarked);
        }
        self.write("{")?;
        self.write_items(keys.into_iter(), depth, |dumper, key| {
            dumper.write_key(key, depth + 1)?;
            dumper.write(dumper.notation.key_separator())?;
            dumper.write_value(&map.get_item(key)?, depth + 1)
        })?;
        self.write("}")
    }

    fn write_key(&mut self, key: &Value, depth: usize) -> Result<(), Error> {
        match self.notation {
            // JSON's keys are strings, so `1` is written `"1"`.
            Notation::Json(style) if key.as_str().is_none() => {
                let text = to_json(self.state, key, style)?;
                self.write(&json_string(&text, style))
            }
            _ => self.write_value(key, depth),
        }
    }

    /// Writes what stands between the brackets of a container at `depth`. Returns the number of items.
    fn write_items(
        &mut self,
        items: impl Iterator<Item = Value>,
        depth: usize,
        write_item: impl Fn(&mut Self, &Value) -> Result<(), Error>,
    ) -> Result<usize, Error> {
        let mut count = 0;
        for item in items {
            if count > 0 {
                self.write(self.notation.item_separator())?;
            }
            self.start_line(depth + 1)?;
            write_item(self, &item)?;
            count += 1;
        }
        if count > 0 {
            self.start_line(depth)?;
        }
        Ok(count)
    }

    /// Starts an indented line, if the notation has lines.
    fn start_line(&mut self, depth: usize) -> Result<(), Error> {
        if let Some(indent) = self.notation.indent() {
            self.write("\n")?;
            for _ in 0..depth {
                self.write(indent)?;
            }
        }
        Ok(())
    }
}

fn scalar_repr(value: &Value) -> Result<String, Error> {
    Ok(match value.kind() {
        ValueKind::String => string_repr(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => float_text(value)?.replace("NaN", "nan"),
        ValueKind::Undefined => "Undefined".into(),
        _ => value.to_string(),
    })
}

fn scalar_json(value: &Value, style: &JsonStyle) -> Result<String, Error> {
    Ok(match value.kind() {
        ValueKind::String => json_string(value.as_str().unwrap_or_default(), style),
        ValueKind::Number if value.is_integer() => value.to_string(),
        ValueKind::Number => float_text(value)?.replace("inf", "Infinity"),
        ValueKind::None => "null".into(),
        ValueKind::Bool => value.is_true().to_string(),
        kind => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
    })
}

/// The shortest digits that read back as the same number, with an exponent below 1e-4 and from 1e16 on. Rust's `Debug`
/// does the same, but Python gives the exponent a sign and at least two digits.
fn float_text(value: &Value) -> Result<String, Error> {
    let text = format!("{:?}", f64::try_from(value.clone())?);
    Ok(match text.split_once('e') {
        Some((mantissa, exponent)) => format!("{mantissa}e{:+03}", exponent.parse::<i32>().unwrap_or_default()),
        None => text,
    })
}

/// A taint mark is never escaped, here or in [`string_repr`], since it must be found again in the prompt.
fn json_string(text: &str, style: &JsonStyle) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    if !style.ensure_ascii {
        return quoted;
    }
    let mut ascii = String::new();
    for c in quoted.chars() {
        if c <= '~' || c == MARK {
            ascii.push(c);
        } else {
            for unit in c.encode_utf16(&mut [0; 2]) {
                ascii += &format!("\\u{unit:04x}");
            }
        }
    }
    ascii
}

fn string_repr(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for c in text.chars() {
        let code = u32::from(c);
        match c {
            '\\' | '\n' | '\r' | '\t' => out.extend(c.escape_default()),
            _ if c == quote => out.extend(['\\', c]),
            _ if c == MARK || is_printable(c) => out.push(c),
            _ if code <= 0xff => out += &format!("\\x{code:02x}"),
            _ if code <= 0xffff => out += &format!("\\u{code:04x}"),
            _ => out += &format!("\\U{code:08x}"),
        }
    }
    out.push(quote);
    out
}

/// Python's `str.isprintable`: anything but Unicode's "other" and "separator" categories, and the space.
fn is_printable(c: char) -> bool {
    static UNPRINTABLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[\p{C}\p{Z}]").expect("the pattern is valid"));
    matches!(c, ' '..='~') || !UNPRINTABLE.is_match(&*c.encode_utf8(&mut [0; 4])).unwrap_or_default()
}
