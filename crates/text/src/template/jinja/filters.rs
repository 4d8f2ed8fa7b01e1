//! The filters and tests that transformers adds, or that behave differently in Jinja and in MiniJinja.

use std::collections::BTreeMap;

use minijinja::{
    Environment, Error, State, Value,
    value::{Kwargs, ValueKind},
};

use super::{
    dumps::{self, JsonStyle, Separators},
    invalid,
    limits::BYTES_PER_FUEL,
    methods::{self, Sides},
};
use crate::template::taint;

/// The most spaces of one level of `tojson`'s indentation.
const MAX_INDENT: i64 = 256;

pub(super) fn register(environment: &mut Environment) {
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", dumps::to_str);
    environment.add_filter("trim", trim);
    environment.add_filter("replace", replace);
    environment.add_filter("dictsort", dictsort);
    environment.add_filter("length", length);
    environment.add_filter("count", length);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
    });
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
}

/// The `tojson` of transformers, which takes the arguments of `json.dumps`. Unlike Jinja's, it does not escape HTML.
fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<Value>,
    indent: Option<Value>,
    kwargs: Kwargs,
) -> Result<String, Error> {
    let kwarg = |name| kwargs.get::<Option<Value>>(name);
    let mut style = JsonStyle::default();
    if let Some(indent) = indent.or(kwarg("indent")?) {
        style.indent = Some(indent_text(&indent)?);
    }
    if let Some(pair) = kwarg("separators")? {
        let item = dumps::to_str(state, &pair.get_item_by_index(0)?)?;
        let key = dumps::to_str(state, &pair.get_item_by_index(1)?)?;
        style.separators = Some(Separators { item, key });
    }
    style.ensure_ascii = ensure_ascii.or(kwarg("ensure_ascii")?).is_some_and(|flag| flag.is_true());
    style.sort_keys = kwarg("sort_keys")?.is_some_and(|flag| flag.is_true());
    kwargs.assert_all_used()?;
    dumps::to_json(state, value, &style)
}

/// An indent is given as its text, or as a number of spaces.
fn indent_text(indent: &Value) -> Result<String, Error> {
    if let Some(text) = indent.as_str() {
        return Ok(text.to_owned());
    }
    match indent.as_i64() {
        Some(spaces) if spaces <= MAX_INDENT => Ok(" ".repeat(spaces.max(0) as usize)),
        _ => Err(invalid(format!("tojson's indent must be text or at most {MAX_INDENT}"))),
    }
}

fn trim(state: &State, value: &Value, chars: Option<&str>) -> Result<String, Error> {
    Ok(methods::strip(&dumps::to_str(state, value)?, Sides::Both, chars).to_owned())
}

fn replace(state: &State, value: &Value, old: &Value, new: &Value, count: Option<i64>) -> Result<String, Error> {
    let text = dumps::to_str(state, value)?;
    methods::replace(state, &text, &dumps::to_str(state, old)?, &dumps::to_str(state, new)?, count)
}

/// In Jinja an undefined value has length 0.
fn length(value: &Value) -> Result<usize, Error> {
    if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
}

/// The built-in filter, made to ignore taint marks. The keys that it returns still have theirs.
fn dictsort(state: &State, map: &Value, kwargs: Kwargs) -> Result<Vec<Value>, Error> {
    let mut unmarked_pairs = Vec::new();
    let mut original_keys = BTreeMap::new();
    for key in map.try_iter()? {
        state.consume_fuel(1 + key.as_str().map_or(0, str::len) as u64 / BYTES_PER_FUEL)?;
        let unmarked_key = taint::unmarked(&key);
        unmarked_pairs.push((unmarked_key.clone(), map.get_item(&key)?));
        original_keys.insert(unmarked_key, key);
    }
    let mut sorted = Vec::new();
    for pair in minijinja::filters::dictsort(&Value::from_pairs(unmarked_pairs), kwargs)?.try_iter()? {
        let key = original_keys.get(&pair.get_item_by_index(0)?).cloned().unwrap_or_default();
        sorted.push((key, pair.get_item_by_index(1)?).into());
    }
    Ok(sorted)
}
