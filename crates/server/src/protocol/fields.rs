//! Reads a request's JSON a field at a time.
//!
//! Nothing here stops at a problem. It goes to the [`Findings`], and the field counts as absent, so that one refusal
//! can list them all. A field that no parser takes is named there as ignored, when its [`Object`] is dropped.

use super::findings::Findings;
use crate::{
    error::{Error, Result},
    limits,
};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::{fmt::Display, ops::RangeInclusive};

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";
/// So long a run of the characters of base64 counts as that.
const MIN_BASE64_BYTES: usize = 1024;
/// The `type` of each protocol's object that holds an image. Ollama has a list `images` instead.
const IMAGE_TYPES: [&str; 3] = ["image_url", "input_image", "image"];

/// A value that has been taken from a request.
pub struct Field {
    /// Where it stood, such as `messages[0].role`.
    path: String,
    pub value: Value,
    findings: Findings,
}

impl Field {
    /// Records a problem with this field. The result is always `None`, for the caller to return.
    pub fn refuse<T>(&self, problem: impl Display) -> Option<T> {
        self.findings.refuse(Error::invalid(&self.path, problem));
        None
    }

    /// Like [`refuse`](Self::refuse), for a value that is valid in the protocol but that this server cannot honour.
    pub fn refuse_unsupported<T>(&self, problem: impl Display) -> Option<T> {
        self.findings.refuse(Error::invalid(&self.path, problem).code("unsupported_parameter"));
        None
    }

    /// The field without its value, for a refusal after that has been consumed.
    pub fn place(&self) -> Self {
        Self { path: self.path.clone(), value: Value::Null, findings: self.findings.clone() }
    }

    /// Names the field as ignored, although it has been taken.
    pub fn ignore(&self) {
        self.findings.ignore(&self.path);
    }

    /// Deserializes a copy of the value, or refuses it.
    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        match T::deserialize(&self.value) {
            Ok(value) => Some(value),
            Err(error) => self.refuse(error),
        }
    }

    /// The value if it is a whole number, which spreadsheets and some languages write as `4.0`. It refuses nothing.
    pub fn as_integer(&self) -> Option<i128> {
        let number = self.value.as_number()?;
        number.as_i128().or(number.as_f64().filter(|float| float.fract() == 0.0).map(|float| float as i128))
    }

    /// Refuses all but a whole number in this range.
    pub fn count_in(&self, range: RangeInclusive<usize>) -> Option<usize> {
        if let Some(count) = self.as_integer().and_then(|integer| usize::try_from(integer).ok())
            && range.contains(&count)
        {
            return Some(count);
        }
        match range.into_inner() {
            (min, usize::MAX) => self.refuse(format!("must be a whole number, at least {min}")),
            (min, max) => self.refuse(format!("must be a whole number from {min} to {max}")),
        }
    }

    /// Refuses all but these strings.
    pub fn one_of(&self, choices: &[&'static str]) -> Option<&'static str> {
        let found = choices.iter().copied().find(|choice| self.value == *choice);
        found.or_else(|| self.refuse(format!("{} is not supported; use {}", self.value, choices.join(", "))))
    }

    /// The items of a list. There are none if it is refused.
    pub fn into_list(self, max_items: usize) -> Vec<Field> {
        let problem = match self.value {
            Value::Array(items) if items.len() <= max_items => {
                let to_field = |(index, value)| Field {
                    path: format!("{}[{index}]", self.path),
                    value,
                    findings: self.findings.clone(),
                };
                return items.into_iter().enumerate().map(to_field).collect();
            }
            Value::Array(ref items) => format!("has {} items, and the limit is {max_items}", items.len()),
            _ => "must be a list".to_owned(),
        };
        self.refuse::<()>(problem);
        Vec::new()
    }

    pub fn into_non_empty_list(self, max_items: usize) -> Vec<Field> {
        if self.value.as_array().is_some_and(Vec::is_empty) {
            self.refuse::<()>("must not be empty");
        }
        self.into_list(max_items)
    }

    pub fn into_object(self) -> Option<Object> {
        match self.value {
            Value::Object(map) => Some(Object { path: self.path, map, findings: self.findings }),
            _ => self.refuse("must be an object"),
        }
    }
}

/// A JSON object whose fields are taken out one by one. A null counts as absent. Dropping it names the fields that are
/// left as ignored.
pub struct Object {
    /// Where it stood. For the request itself this is empty.
    path: String,
    map: Map<String, Value>,
    pub findings: Findings,
}

impl Object {
    /// Parses the body of a request.
    pub fn parse(body: &[u8], findings: &Findings) -> Result<Self> {
        check_size(body)?;
        match serde_json::from_slice(body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body)) {
            Ok(json) => Self::from_json(json, findings),
            Err(error) if error.to_string().starts_with("recursion limit") => Err(too_deep()),
            Err(error) => Err(Error::new(400, format!("the request is not valid JSON: {error}"))),
        }
    }

    /// For a request that has been parsed already.
    pub fn from_json(json: Value, findings: &Findings) -> Result<Self> {
        if depth(&json) > limits::NESTING {
            return Err(too_deep());
        }
        if text_bytes(&json) > limits::JSON_BYTES {
            return Err(Error::too_large());
        }
        match json {
            Value::Object(map) => Ok(Self { path: String::new(), map, findings: findings.clone() }),
            _ => Err(Error::new(400, "the request must be a JSON object")),
        }
    }

    /// The fields, of which those that have been taken are null.
    pub fn remaining(&self) -> &Map<String, Value> {
        &self.map
    }

    /// Looks at a field without taking it.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.map.get(name).filter(|value| !value.is_null())
    }

    pub fn take(&mut self, name: &str) -> Option<Field> {
        let value = self.map.get_mut(name).map(Value::take).filter(|value| !value.is_null())?;
        Some(Field { path: self.path_of(name), value, findings: self.findings.clone() })
    }

    /// Takes a field that servers have several names for. The first name that is present counts.
    pub fn take_first(&mut self, names: &[&str]) -> Option<Field> {
        names.iter().find_map(|name| self.take(name))
    }

    /// Takes a field and deserializes it.
    pub fn take_as<T: DeserializeOwned>(&mut self, name: &str) -> Option<T> {
        self.take(name)?.read()
    }

    /// An absent flag is false.
    pub fn take_flag(&mut self, name: &str) -> bool {
        self.take_as(name).unwrap_or(false)
    }

    pub fn take_count(&mut self, name: &str, range: RangeInclusive<usize>) -> Option<usize> {
        self.take(name)?.count_in(range)
    }

    /// An absent list is empty.
    pub fn take_list(&mut self, name: &str, max_items: usize) -> Vec<Field> {
        self.take(name).map_or_else(Vec::new, |field| field.into_list(max_items))
    }

    /// An absent object is empty.
    pub fn take_object(&mut self, name: &str) -> Object {
        let empty = Self { path: self.path_of(name), map: Map::new(), findings: self.findings.clone() };
        self.take(name).and_then(Field::into_object).unwrap_or(empty)
    }

    /// Takes a field, and refuses the request if it is absent.
    pub fn require(&mut self, name: &str) -> Option<Field> {
        self.take(name).or_else(|| self.refuse(name, "is required"))
    }

    pub fn require_string(&mut self, name: &str) -> Option<String> {
        self.require(name)?.read()
    }

    pub fn require_non_empty_list(&mut self, name: &str, max_items: usize) -> Vec<Field> {
        self.require(name).map_or_else(Vec::new, |field| field.into_non_empty_list(max_items))
    }

    /// The object under `name` if there is one, and otherwise this one. Chat has the fields of a tool or a call under a
    /// key that is named for its type, where Responses has them beside the type.
    pub fn nested_or_self(mut self, name: &str) -> Option<Object> {
        match self.take(name) {
            Some(nested) => nested.into_object(),
            None => Some(self),
        }
    }

    pub fn set(&mut self, name: &str, value: Value) {
        self.map.insert(name.to_owned(), value);
    }

    /// Gives an absent field a value.
    pub fn set_default(&mut self, name: &str, value: Value) {
        if self.peek(name).is_none() {
            self.set(name, value);
        }
    }

    /// Discards fields without naming them as ignored. This is for those that ask for nothing, such as the details of
    /// an answer that a client has sent back.
    pub fn accept(&mut self, names: &[&str]) {
        for name in names {
            self.take(name);
        }
    }

    /// Discards all fields without naming them as ignored.
    pub fn accept_all(&mut self) {
        self.map.clear();
    }

    /// Accepts a field if it has this value, which asks for what happens anyway. Any other value is named as ignored.
    pub fn accept_if(&mut self, name: &str, value: impl Into<Value>) {
        if self.peek(name) == Some(&value.into()) {
            self.accept(&[name]);
        }
    }

    /// Accepts a field if it has this value, and refuses any other. This is for fields whose neglect would make the
    /// answer wrong.
    pub fn accept_only(&mut self, name: &str, value: impl Into<Value>, problem: &str) {
        self.accept_if(name, value);
        if let Some(field) = self.take(name) {
            field.refuse_unsupported::<()>(problem);
        }
    }

    /// Ignores the whole object under one name, made of its place and its type: `tools[].web_search`.
    pub fn ignore_as(mut self, type_name: &str) {
        self.findings.ignore(&self.path_of(type_name));
        self.map.clear();
    }

    /// Records a problem with one of its fields. The result is always `None`, for the caller to return.
    pub fn refuse<T>(&self, name: &str, problem: impl Display) -> Option<T> {
        self.findings.refuse(Error::invalid(&self.path_of(name), problem));
        None
    }

    /// Refuses the whole object for its `type`, since the answer would be wrong without it. The result is `None`.
    pub fn refuse_type<T>(mut self, problem: impl Display) -> Option<T> {
        self.findings.refuse(Error::invalid(&self.path_of("type"), problem).code("unsupported_parameter"));
        self.map.clear();
        None
    }

    fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        for (name, value) in &self.map {
            if !value.is_null() {
                self.findings.ignore(&self.path_of(name));
            }
        }
    }
}

/// Refuses a request that is too large. JSON takes many times its size once it is parsed, and base64 does not, so that
/// has a higher limit. Whether the base64 is an image's shows only after parsing, in [`text_bytes`].
pub fn check_size(json: &[u8]) -> Result<()> {
    if json.len() > limits::BODY_BYTES {
        return Err(Error::too_large());
    }
    if json.len() <= limits::JSON_BYTES {
        return Ok(());
    }
    // Some writers of JSON escape the slashes, and some of base64 break its lines.
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/=\\".contains(byte);
    let run_lengths = json.split(|byte| !is_base64(byte)).map(<[u8]>::len);
    let base64_bytes: usize = run_lengths.filter(|&length| length >= MIN_BASE64_BYTES).sum();
    if json.len() - base64_bytes > limits::JSON_BYTES { Err(Error::too_large()) } else { Ok(()) }
}

/// The bytes of all keys and strings but those of images.
fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(map) if !IMAGE_TYPES.iter().any(|name| value["type"] == *name) => {
            map.iter().filter(|(key, _)| *key != "images").map(|(key, value)| key.len() + text_bytes(value)).sum()
        }
        _ => 0,
    }
}

fn too_deep() -> Error {
    Error::new(400, format!("the JSON is nested more than {} levels deep", limits::NESTING))
}

/// The levels of lists and objects. The JSON parser's own limit bounds this recursion.
fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(map) => 1 + map.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
