//! Reads a request's JSON a field at a time.
//!
//! Nothing here stops at a problem: it goes to the [`Findings`], and the field counts as absent, so that one refusal can
//! list them all. A field that nobody takes is named there as ignored.

use super::Findings;
use crate::{
    error::{Error, Result},
    limits,
};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::{fmt::Display, ops::RangeInclusive};

/// A value, and where in the request it stood.
pub struct Field {
    path: String,
    pub value: Value,
    findings: Findings,
}

impl Field {
    /// Always `None`, for the caller to return.
    pub fn refuse<T>(&self, problem: impl Display) -> Option<T> {
        self.findings.refuse(Error::invalid(&self.path, problem));
        None
    }

    /// Refuses what is valid in the protocol, and what the answer would be wrong without.
    pub fn unsupported<T>(&self, problem: impl Display) -> Option<T> {
        self.findings.refuse(Error::invalid(&self.path, problem).code("unsupported_parameter"));
        None
    }

    pub fn ignore(&self) {
        self.findings.ignore(&self.path);
    }

    /// Reads a copy, so that the field can still be refused.
    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(&self.value).map_or_else(|error| self.refuse(error), Some)
    }

    /// A whole number, which spreadsheets and some languages write as `4.0`.
    pub fn integer(&self) -> Option<i128> {
        let number = self.value.as_number()?;
        number.as_i128().or(number.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128))
    }

    pub fn count(&self, range: RangeInclusive<usize>) -> Option<usize> {
        let count = self.integer().and_then(|count| usize::try_from(count).ok());
        count.filter(|count| range.contains(count)).or_else(|| match range.into_inner() {
            (least, usize::MAX) => self.refuse(format!("must be a whole number, at least {least}")),
            (least, most) => self.refuse(format!("must be a whole number from {least} to {most}")),
        })
    }

    pub fn list(self, most: usize) -> Vec<Field> {
        match self.value {
            Value::Array(items) if items.len() <= most => {
                let field =
                    |(i, value)| Field { path: format!("{}[{i}]", self.path), value, findings: self.findings.clone() };
                Some(items.into_iter().enumerate().map(field).collect())
            }
            Value::Array(ref items) => self.refuse(format!("has {} items, and the limit is {most}", items.len())),
            _ => self.refuse("must be a list"),
        }
        .unwrap_or_default()
    }

    /// A list with at least one item.
    pub fn filled_list(self, most: usize) -> Vec<Field> {
        if self.value.as_array().is_some_and(Vec::is_empty) {
            self.refuse::<()>("must not be empty");
        }
        self.list(most)
    }

    pub fn object(self) -> Option<Object> {
        match self.value {
            Value::Object(map) => Some(Object { path: self.path, map, findings: self.findings }),
            _ => self.refuse("must be an object"),
        }
    }

    /// Refuses all but these strings.
    pub fn one_of(&self, choices: &[&'static str]) -> Option<&'static str> {
        let found = choices.iter().copied().find(|choice| self.value == *choice);
        found.or_else(|| self.refuse(format!("{} is not supported; use {}", self.value, choices.join(", "))))
    }
}

/// An object whose fields have not all been taken. A null counts as absent.
pub struct Object {
    path: String,
    map: Map<String, Value>,
    pub findings: Findings,
}

impl Object {
    pub fn parse(body: &[u8], findings: &Findings) -> Result<Self> {
        let too_deep = || Error::new(400, format!("the JSON is nested more than {} levels deep", limits::NESTING));
        match serde_json::from_slice(body.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(body)) {
            Ok(value) if depth(&value) > limits::NESTING => Err(too_deep()),
            Ok(Value::Object(map)) => Ok(Self { path: String::new(), map, findings: findings.clone() }),
            Ok(_) => Err(Error::new(400, "the request must be a JSON object")),
            Err(error) if error.to_string().starts_with("recursion limit") => Err(too_deep()),
            Err(error) => Err(Error::new(400, format!("the request is not valid JSON: {error}"))),
        }
    }

    /// The fields that have not been taken.
    pub fn fields(&self) -> &Map<String, Value> {
        &self.map
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.map.get(name).filter(|value| !value.is_null())
    }

    pub fn take(&mut self, name: &str) -> Option<Field> {
        let value = self.map.get_mut(name).map(Value::take).filter(|value| !value.is_null())?;
        Some(Field { path: self.path_of(name), value, findings: self.findings.clone() })
    }

    /// Takes a field that servers have several names for. The first name that is present counts.
    pub fn take_any(&mut self, names: &[&str]) -> Option<Field> {
        names.iter().find_map(|name| self.take(name))
    }

    pub fn need(&mut self, name: &str) -> Option<Field> {
        self.take(name).or_else(|| self.refuse(name, "is required"))
    }

    pub fn get<T: DeserializeOwned>(&mut self, name: &str) -> Option<T> {
        self.take(name)?.read()
    }

    pub fn string(&mut self, name: &str) -> Option<String> {
        self.need(name)?.read()
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.get(name).unwrap_or(false)
    }

    pub fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> Option<usize> {
        self.take(name)?.count(range)
    }

    /// An absent list is empty.
    pub fn list(&mut self, name: &str, most: usize) -> Vec<Field> {
        self.take(name).map_or_else(Vec::new, |field| field.list(most))
    }

    /// An absent object is empty.
    pub fn object(&mut self, name: &str) -> Object {
        let empty = Self { path: self.path_of(name), map: Map::new(), findings: self.findings.clone() };
        self.take(name).and_then(Field::object).unwrap_or(empty)
    }

    /// Chat has the fields of a tool or a call under a key that is named for its type, and Responses beside the type.
    pub fn unwrap(mut self, name: &str) -> Option<Object> {
        match self.take(name) {
            Some(inner) => inner.object(),
            None => Some(self),
        }
    }

    pub fn set(&mut self, name: &str, value: Value) {
        self.map.insert(name.to_owned(), value);
    }

    /// Gives an absent field a value.
    pub fn fill(&mut self, name: &str, value: Value) {
        if self.peek(name).is_none() {
            self.set(name, value);
        }
    }

    /// Accepts, without naming them, fields that ask for nothing: those of an answer that a client has sent back.
    pub fn skip(&mut self, names: &[&str]) {
        names.iter().for_each(|name| drop(self.take(name)));
    }

    /// Accepts a field whose value asks for what happens anyway. With any other, it is left to be named as ignored.
    pub fn skip_if(&mut self, name: &str, value: impl Into<Value>) {
        if self.peek(name) == Some(&value.into()) {
            self.skip(&[name]);
        }
    }

    /// Accepts a field only with a value that asks for what happens anyway. With any other, the answer would be wrong.
    pub fn only(&mut self, name: &str, value: impl Into<Value>, problem: &str) {
        self.skip_if(name, value);
        self.take(name).and_then(|field| field.unsupported::<()>(problem));
    }

    /// Leaves out the whole object, which is named by its place and its type.
    pub fn ignore_as(mut self, kind: &str) {
        self.findings.ignore(&self.path_of(kind));
        self.map.clear();
    }

    /// Always `None`, for the caller to return.
    pub fn refuse<T>(&self, name: &str, problem: impl Display) -> Option<T> {
        self.findings.refuse(Error::invalid(&self.path_of(name), problem));
        None
    }

    /// Refuses the whole object for its type, since the answer would be wrong without it.
    pub fn unsupported<T>(mut self, problem: impl Display) -> Option<T> {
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
        for (name, _) in self.map.iter().filter(|(_, value)| !value.is_null()) {
            self.findings.ignore(&self.path_of(name));
        }
    }
}

/// The parser's own limit bounds this recursion.
fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(map) => 1 + map.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
