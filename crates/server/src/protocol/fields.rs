//! Reads a request's JSON a field at a time. Each error names its field, and a field that nobody takes is refused.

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
}

impl Field {
    pub fn refuse(&self, problem: impl Display) -> Error {
        Error::invalid(&self.path, problem)
    }

    /// Reads a copy, so that the field can still be refused.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.value).map_err(|error| self.refuse(error))
    }

    pub fn count(&self, range: RangeInclusive<usize>) -> Result<usize> {
        let count = self.value.as_u64().and_then(|count| usize::try_from(count).ok());
        count.filter(|count| range.contains(count)).ok_or_else(|| match range.into_inner() {
            (least, usize::MAX) => self.refuse(format!("must be a whole number, at least {least}")),
            (least, most) => self.refuse(format!("must be a whole number from {least} to {most}")),
        })
    }

    pub fn list(self, most: usize) -> Result<Vec<Field>> {
        match self.value {
            Value::Array(items) if items.len() <= most => {
                let field = |(i, value)| Field { path: format!("{}[{i}]", self.path), value };
                Ok(items.into_iter().enumerate().map(field).collect())
            }
            Value::Array(ref items) => Err(self.refuse(format!("has {} items, and the limit is {most}", items.len()))),
            _ => Err(self.refuse("must be a list")),
        }
    }

    /// A list with at least one item.
    pub fn filled_list(self, most: usize) -> Result<Vec<Field>> {
        if self.value.as_array().is_some_and(Vec::is_empty) {
            return Err(self.refuse("must not be empty"));
        }
        self.list(most)
    }

    pub fn object(self) -> Result<Object> {
        match self.value {
            Value::Object(map) => Ok(Object { path: self.path, map }),
            _ => Err(self.refuse("must be an object")),
        }
    }

    /// Refuses all but these strings.
    pub fn one_of(&self, choices: &[&'static str]) -> Result<&'static str> {
        let found = choices.iter().find(|choice| self.value == **choice);
        found
            .copied()
            .ok_or_else(|| self.refuse(format!("{} is not supported; use {}", self.value, choices.join(", "))))
    }
}

/// An object whose fields have not all been taken. A null counts as absent.
pub struct Object {
    path: String,
    map: Map<String, Value>,
}

impl Object {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let too_deep = || Error::new(400, format!("the JSON is nested more than {} levels deep", limits::NESTING));
        match serde_json::from_slice(body.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(body)) {
            Ok(value) if depth(&value) > limits::NESTING => Err(too_deep()),
            Ok(Value::Object(map)) => Ok(Self { path: String::new(), map }),
            Ok(_) => Err(Error::new(400, "the request must be a JSON object")),
            Err(error) if error.to_string().starts_with("recursion limit") => Err(too_deep()),
            Err(error) => Err(Error::new(400, format!("the request is not valid JSON: {error}"))),
        }
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.map.get(name).filter(|value| !value.is_null())
    }

    pub fn take(&mut self, name: &str) -> Option<Field> {
        let value = self.map.get_mut(name).map(Value::take).filter(|value| !value.is_null())?;
        Some(Field { path: self.path_of(name), value })
    }

    pub fn need(&mut self, name: &str) -> Result<Field> {
        self.take(name).ok_or_else(|| self.refuse(name, "is required"))
    }

    pub fn get<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.take(name).map(|field| field.read()).transpose()
    }

    pub fn string(&mut self, name: &str) -> Result<String> {
        self.need(name)?.read()
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    pub fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        self.take(name).map(|field| field.count(range)).transpose()
    }

    /// An absent list is empty.
    pub fn list(&mut self, name: &str, most: usize) -> Result<Vec<Field>> {
        self.take(name).map_or(Ok(Vec::new()), |field| field.list(most))
    }

    /// An absent object is empty.
    pub fn object(&mut self, name: &str) -> Result<Object> {
        self.take(name).map_or_else(|| Ok(Self { path: self.path_of(name), map: Map::new() }), Field::object)
    }

    /// Gives an absent field a value.
    pub fn fill(&mut self, name: &str, value: Value) {
        if self.peek(name).is_none() {
            self.map.insert(name.to_owned(), value);
        }
    }

    /// Accepts fields that have no bearing on the answer.
    pub fn skip(&mut self, names: &[&str]) {
        names.iter().for_each(|name| drop(self.take(name)));
    }

    /// Accepts a field only with a value that asks for what happens anyway.
    pub fn only(&mut self, name: &str, value: impl Into<Value>) -> Result<()> {
        let value = value.into();
        // 1 and 1.0 are unequal as JSON values.
        let same = |given: &Value| *given == value || given.is_number() && given.as_f64() == value.as_f64();
        match self.take(name) {
            Some(field) if !same(&field.value) => {
                Err(field.refuse(format!("{} is not supported; use {value} or leave it out", field.value)))
            }
            _ => Ok(()),
        }
    }

    pub fn refuse(&self, name: &str, problem: impl Display) -> Error {
        Error::invalid(&self.path_of(name), problem)
    }

    /// Refuses whatever is left.
    pub fn finish(self) -> Result<()> {
        match self.map.iter().find(|(_, value)| !value.is_null()) {
            Some((name, _)) => Err(self.refuse(name, "is not supported; leave it out").code("unsupported_parameter")),
            None => Ok(()),
        }
    }

    fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) }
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
