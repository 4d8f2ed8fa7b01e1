//! Typed, bounded reading of an untrusted JSON object.

use crate::{Error, Result, limits::*, shown};
use lowbeam_plan::{Activation, ensure};
use serde_json::{Map, Value};
use std::{cell::RefCell, collections::BTreeSet, ops::RangeInclusive};

/// A key set to null counts as absent, but takes no default.
#[derive(Clone, Default)]
pub struct Config {
    /// What messages put before a key, such as `text_config.`.
    path: String,
    values: Map<String, Value>,
    read: RefCell<BTreeSet<String>>,
}

impl Config {
    pub fn new(value: &Value) -> Result<Self> {
        let values = value.as_object().ok_or_else(|| Error::new("the model's config is not a JSON object"))?;
        Ok(Self { values: values.clone(), ..Self::default() })
    }

    /// The object under a key.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let values = self.typed(key, "an object", |value| value.as_object().cloned())?;
        Ok(values.map(|values| Self { path: format!("{}{key}.", self.path), values, ..Self::default() }))
    }

    /// The keys that begin with a prefix, without it.
    pub fn under(&self, prefix: &str) -> Self {
        let strip = |(key, value): (&String, &Value)| Some((key.strip_prefix(prefix)?.to_owned(), value.clone()));
        let values = self.values.iter().filter_map(strip).collect();
        Self { path: format!("{}{prefix}", self.path), values, ..Self::default() }
    }

    /// Fills absent keys from an object.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut filled = self.clone();
        for (key, value) in defaults.as_object().into_iter().flatten() {
            filled.values.entry(key).or_insert_with(|| value.clone());
        }
        filled
    }

    /// Replaces keys with those of another section, whose name messages then use.
    pub fn with_overrides(self, overrides: Option<Self>) -> Self {
        match overrides {
            Some(overrides) => overrides.with_defaults(Value::Object(self.values)),
            None => self,
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.read.borrow_mut().insert(key.into());
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// A whole number from 1 to `max`.
    pub fn size(&self, key: &str, max: usize) -> Result<usize> {
        self.required(key, self.optional_size(key, max)?)
    }

    pub fn optional_size(&self, key: &str, max: usize) -> Result<Option<usize>> {
        self.whole(key, 1..=max)
    }

    /// A whole number from 0 to `max`; 0 if absent.
    pub fn count(&self, key: &str, max: usize) -> Result<usize> {
        Ok(self.whole(key, 0..=max)?.unwrap_or(0))
    }

    /// The size of a head, by default an equal share of the hidden size.
    pub fn head_dim(&self, key: &str, hidden: usize, heads: usize) -> Result<usize> {
        let size = self.optional_size(key, MAX_HEAD_DIM)?.unwrap_or(hidden / heads);
        let fits = (1..=MAX_HEAD_DIM).contains(&size);
        ensure!(fits, "{heads} heads in a hidden size of {hidden} have {size} values each, not 1 to {MAX_HEAD_DIM}");
        Ok(size)
    }

    pub fn number(&self, key: &str, range: RangeInclusive<f64>) -> Result<f64> {
        self.required(key, self.optional_number(key, range)?)
    }

    pub fn optional_number(&self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        let wanted = format!("a number from {:?} to {:?}", range.start(), range.end());
        self.typed(key, &wanted, |value| value.as_f64().filter(|number| range.contains(number)))
    }

    /// A multiplier or a soft cap.
    pub fn factor(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.optional_number(key, FACTOR)?.map(|factor| factor as f32))
    }

    /// False if absent.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional_flag(key)?.unwrap_or(false))
    }

    pub fn optional_flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn text(&self, key: &str) -> Result<&str> {
        self.required(key, self.optional_text(key)?)
    }

    pub fn optional_text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    /// A list of `len` entries, each of which `entry` understands.
    pub fn list<T>(&self, key: &str, len: usize, entry: impl Fn(&Value) -> Option<T>) -> Result<Option<Vec<T>>> {
        let Some(list) = self.typed(key, "a list", Value::as_array)? else { return Ok(None) };
        ensure!(list.len() == len, "the config's {}{key} has {} entries, but needs {len}", self.path, list.len());
        list.iter()
            .map(|value| entry(value).ok_or_else(|| self.unsupported(key, value)))
            .collect::<Result<_>>()
            .map(Some)
    }

    /// SiLU if absent.
    pub fn activation(&self, key: &str) -> Result<Activation> {
        match self.optional_text(key)? {
            None | Some("silu" | "swish") => Ok(Activation::Silu),
            Some("gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" | "gelu_tanh") => Ok(Activation::GeluTanh),
            Some("gelu") => Ok(Activation::GeluErf),
            Some(other) => Err(self.unsupported(key, other)),
        }
    }

    /// Refuses features that are switched on: present and not false.
    pub fn refuse(&self, keys: &[&str]) -> Result<()> {
        keys.iter().try_for_each(|key| self.expect(key, false))
    }

    /// Refuses a key that is present with another value than the one implemented.
    pub fn expect(&self, key: &str, implemented: impl Into<Value>) -> Result<()> {
        let implemented = implemented.into();
        let same = |value: &Value| *value == implemented || implemented.as_f64().is_some_and(|number| *value == number);
        self.get(key).filter(|value| !same(value)).map_or(Ok(()), |value| Err(self.unsupported(key, value)))
    }

    /// Refuses every key that is not 0 or false, has not been read and does not begin as a harmless one does.
    pub fn refuse_unread(&self, harmless: &[&str]) -> Result<()> {
        let known = |key: &str| self.read.borrow().contains(key) || harmless.iter().any(|start| key.starts_with(start));
        let unread = self.values.iter().filter(|(key, value)| !known(key) && **value != 0.0);
        self.refuse(&unread.map(|(key, _)| key.as_str()).collect::<Vec<_>>())
    }

    /// Refuses every key that is not null or false, has not been read and is none of these.
    pub fn refuse_unknown(&self, known: &[&str]) -> Result<()> {
        let is_unknown = |key: &&str| !self.read.borrow().contains(*key) && !known.contains(key);
        self.refuse(&self.keys().filter(is_unknown).collect::<Vec<_>>())
    }

    pub fn unsupported(&self, key: &str, value: impl ToString) -> Error {
        let (key, value) = (shown(format!("{}{key}", self.path)), shown(value));
        Error::new(format!(
            "the model needs {key} = {value}, which lowbeam does not support: choose a model without it"
        ))
    }

    pub fn required<T>(&self, key: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| {
            Error::new(format!("the config lacks {}{key}: download or convert the model again", self.path))
        })
    }

    fn whole(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let wanted = format!("a whole number from {} to {}", range.start(), range.end());
        self.typed(key, &wanted, |value| usize::try_from(value.as_u64()?).ok().filter(|number| range.contains(number)))
    }

    fn typed<'a, T>(&'a self, key: &str, wanted: &str, cast: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let wrong =
            |value| Error::new(format!("the config's {}{key} is {}, but must be {wanted}", self.path, shown(value)));
        self.get(key).map(|value| cast(value).ok_or_else(|| wrong(value))).transpose()
    }
}
