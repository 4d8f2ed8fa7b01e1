//! Typed and bounded reading of an untrusted JSON object.

use crate::limits::{FACTOR, MAX_HEAD_DIM};
use crate::{Error, Result};
use lowbeam_error::ensure;
use lowbeam_plan::Activation;
use serde_json::{Map, Value};
use std::{cell::RefCell, collections::BTreeSet, ops::RangeInclusive, rc::Rc};

/// An object whose keys are read one by one. A key that is null counts as absent, but takes no default.
///
/// It remembers which keys have been read, so that the others can be refused. Its clones share that memory.
#[derive(Clone, Default)]
pub struct Config {
    /// What messages put before a key, such as `text_config.`.
    path: String,
    values: Map<String, Value>,
    read_keys: Rc<RefCell<BTreeSet<String>>>,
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
        let values =
            self.values.iter().filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.to_owned(), value.clone())));
        Self { path: format!("{}{prefix}", self.path), values: values.collect(), ..Self::default() }
    }

    /// Fills absent keys from an object.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut filled = self.clone();
        if let Value::Object(defaults) = defaults {
            for (key, value) in defaults {
                filled.values.entry(key).or_insert(value);
            }
        }
        filled
    }

    /// Replaces keys by those of another section, whose name messages then use.
    pub fn with_overrides(self, overrides: Option<Self>) -> Self {
        match overrides {
            Some(overrides) => overrides.with_defaults(Value::Object(self.values)),
            None => self,
        }
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.values.insert(key.into(), value.into());
    }

    /// Takes a key out, and returns its value.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.values.shift_remove(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// The value of a key, of any type.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.read_keys.borrow_mut().insert(key.into());
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// A whole number from 1 to `max`.
    pub fn size(&self, key: &str, max: usize) -> Result<usize> {
        self.required(key, self.optional_size(key, max)?)
    }

    pub fn optional_size(&self, key: &str, max: usize) -> Result<Option<usize>> {
        self.whole_number(key, 1..=max)
    }

    /// A whole number from 0 to `max`, which is 0 if the key is absent.
    pub fn count(&self, key: &str, max: usize) -> Result<usize> {
        Ok(self.whole_number(key, 0..=max)?.unwrap_or(0))
    }

    /// The size of a head, which by default is an equal share of the hidden size.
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

    /// A boolean, which is false if the key is absent.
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

    /// A list of `len` entries, each of which `read_entry` must understand.
    pub fn list<T>(&self, key: &str, len: usize, read_entry: impl Fn(&Value) -> Option<T>) -> Result<Option<Vec<T>>> {
        let Some(list) = self.typed(key, "a list", Value::as_array)? else { return Ok(None) };
        ensure!(list.len() == len, "the config's {}{key} has {} entries, but needs {len}", self.path, list.len());
        self.entries(key, read_entry)
    }

    /// The same for a list of any length.
    pub fn entries<'a, T>(&'a self, key: &str, read_entry: impl Fn(&'a Value) -> Option<T>) -> Result<Option<Vec<T>>> {
        let Some(list) = self.typed(key, "a list", Value::as_array)? else { return Ok(None) };
        let entries = list.iter().map(|value| read_entry(value).ok_or_else(|| self.unsupported(key, value)));
        entries.collect::<Result<_>>().map(Some)
    }

    /// A list of `len` whole numbers within a range, such as each layer's number of heads.
    pub fn sizes(&self, key: &str, len: usize, range: RangeInclusive<usize>) -> Result<Option<Vec<usize>>> {
        self.list(key, len, |entry| as_usize(entry).filter(|size| range.contains(size)))
    }

    /// A list of whole numbers, such as the indices of some layers. It is empty if the key is absent.
    pub fn indices(&self, key: &str) -> Result<BTreeSet<usize>> {
        let read_all = |value: &Value| value.as_array()?.iter().map(as_usize).collect();
        Ok(self.typed(key, "a list of whole numbers", read_all)?.unwrap_or_default())
    }

    /// An activation by its name in transformers, which is SiLU if the key is absent.
    pub fn activation(&self, key: &str) -> Result<Activation> {
        match self.optional_text(key)? {
            None | Some("silu" | "swish") => Ok(Activation::Silu),
            Some("gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" | "gelu_tanh") => Ok(Activation::GeluTanh),
            Some("gelu") => Ok(Activation::GeluErf),
            Some("relu2") => Ok(Activation::ReluSquared),
            Some(other) => Err(self.unsupported(key, other)),
        }
    }

    /// An activation whose key must be there.
    pub fn required_activation(&self, key: &str) -> Result<Activation> {
        self.text(key)?;
        self.activation(key)
    }

    /// Refuses a key that is present with another value than the one implemented.
    pub fn expect(&self, key: &str, implemented: impl Into<Value>) -> Result<()> {
        let implemented = implemented.into();
        let Some(value) = self.get(key) else { return Ok(()) };
        // JSON's 1 and 1.0 are the same number.
        let is_same = *value == implemented || implemented.as_f64().is_some_and(|number| *value == number);
        ensure!(is_same, self.unsupported(key, value));
        Ok(())
    }

    /// Refuses a key that is absent, or has another text than the one implemented.
    pub fn require_text(&self, key: &str, implemented: &str) -> Result<()> {
        self.text(key)?;
        self.expect(key, implemented)
    }

    /// Refuses those of these features that are switched on, which means that their key is present and not false.
    pub fn refuse(&self, keys: &[&str]) -> Result<()> {
        keys.iter().try_for_each(|key| self.expect(key, false))
    }

    /// Refuses those of these features that are switched on and have not been read.
    pub fn refuse_unless_read(&self, keys: &[&str]) -> Result<()> {
        let unread: Vec<&str> = keys.iter().copied().filter(|key| !self.was_read(key)).collect();
        self.refuse(&unread)
    }

    /// Refuses every key that is not 0 or false, has not been read, and begins with none of the harmless prefixes.
    pub fn refuse_unread(&self, harmless_prefixes: &[&str]) -> Result<()> {
        let is_harmless =
            |key: &str| self.values[key] == 0.0 || harmless_prefixes.iter().any(|start| key.starts_with(start));
        self.refuse_unless_read(&self.keys().filter(|key| !is_harmless(key)).collect::<Vec<_>>())
    }

    /// Refuses every key that is not null or false, has not been read, and is none of the known ones.
    pub fn refuse_unknown(&self, known_keys: &[&str]) -> Result<()> {
        self.refuse_unless_read(&self.keys().filter(|key| !known_keys.contains(key)).collect::<Vec<_>>())
    }

    /// The error for a value that lowbeam understands and does not implement.
    pub fn unsupported(&self, key: &str, value: impl ToString) -> Error {
        let key = shown(format!("{}{key}", self.path));
        let value = shown(value);
        Error::new(format!(
            "the model needs {key} = {value}, which lowbeam does not support: choose a model without it"
        ))
    }

    /// Unwraps what was read from a key that must be there.
    pub fn required<T>(&self, key: &str, value: Option<T>) -> Result<T> {
        let path = &self.path;
        value.ok_or_else(|| Error::new(format!("the config lacks {path}{key}: download or convert the model again")))
    }

    fn was_read(&self, key: &str) -> bool {
        self.read_keys.borrow().contains(key)
    }

    fn whole_number(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let wanted = format!("a whole number from {} to {}", range.start(), range.end());
        self.typed(key, &wanted, |value| as_usize(value).filter(|number| range.contains(number)))
    }

    /// Reads a key by `cast`, which gives nothing for a value that is not what `wanted` says in words.
    fn typed<'a, T>(&'a self, key: &str, wanted: &str, cast: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let typed = cast(value);
        ensure!(typed.is_some(), "the config's {}{key} is {}, but must be {wanted}", self.path, shown(value));
        Ok(typed)
    }
}

fn as_usize(value: &Value) -> Option<usize> {
    usize::try_from(value.as_u64()?).ok()
}

/// Makes a name or a value from a file fit for a one-line message.
pub fn shown(value: impl ToString) -> String {
    lowbeam_error::printable(&value.to_string())
}
