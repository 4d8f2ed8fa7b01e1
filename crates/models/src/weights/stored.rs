//! A checkpoint's tensors, with an account of each: it is used, or knowingly skipped, or a reason to refuse the file.

use super::source::{Purpose, Source, missing_tensor, same_but_for_ones};
use crate::config::shown;
use crate::{Error, Result};
use lowbeam_codec::Tensor;
use lowbeam_error::ensure;
use lowbeam_format::Checkpoint;
use std::collections::BTreeMap;

pub struct Stored<'a> {
    /// The entries that have been neither used nor skipped. Tables of integers have no tensor.
    unused: BTreeMap<String, Option<&'a Tensor>>,
    /// The values of those tables that are short lists.
    integers: BTreeMap<String, &'a [u64]>,
    /// Other readings of some tensors, which are handed out in their place.
    replacements: BTreeMap<String, Tensor>,
    /// What has been skipped, in words.
    skipped: Vec<String>,
}

impl<'a> Stored<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Self {
        let mut stored = Self::of_tensors(&checkpoint.tensors);
        stored.unused.extend(checkpoint.tables.iter().map(|name| (name.clone(), None)));
        stored.integers = checkpoint.integers.iter().map(|(name, values)| (name.clone(), &values[..])).collect();
        stored
    }

    /// An account of these tensors alone.
    pub fn of_tensors(tensors: &'a BTreeMap<String, Tensor>) -> Self {
        let unused = tensors.iter().map(|(name, tensor)| (name.clone(), Some(tensor))).collect();
        Self { unused, integers: BTreeMap::new(), replacements: BTreeMap::new(), skipped: Vec::new() }
    }

    /// Knowingly leaves out the entries whose names match, and notes that for the user if there are any.
    pub fn skip(&mut self, what: &str, matches: impl Fn(&str) -> bool) {
        let count_before = self.unused.len();
        self.ignore(matches);
        match count_before - self.unused.len() {
            0 => {}
            1 => self.skipped.push(format!("{what} (1 tensor)")),
            count => self.skipped.push(format!("{what} ({count} tensors)")),
        }
    }

    /// Leaves out the entries whose names match without a note, because something else uses them.
    pub fn ignore(&mut self, matches: impl Fn(&str) -> bool) {
        self.unused.retain(|name, _| !matches(name));
    }

    /// The same for tensors, by anything about them.
    pub fn ignore_tensors(&mut self, matches: impl Fn(&Tensor) -> bool) {
        self.unused.retain(|_, tensor| !tensor.is_some_and(&matches));
    }

    /// Replaces a prefix in every name that has it.
    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        self.map_names(|name| name.strip_prefix(from).map(|rest| format!("{to}{rest}")).unwrap_or(name))
    }

    /// Replaces the first text of each pair by the second, wherever a name has it.
    pub fn respell(&mut self, synonyms: &[(&str, &str)]) -> Result<()> {
        self.map_names(|name| synonyms.iter().fold(name, |name, (from, to)| name.replace(from, to)))
    }

    fn map_names(&mut self, new_name: impl Fn(String) -> String) -> Result<()> {
        let integers = std::mem::take(&mut self.integers);
        self.integers = integers.into_iter().map(|(name, list)| (new_name(name), list)).collect();
        for (name, tensor) in std::mem::take(&mut self.unused) {
            let name = new_name(name);
            ensure!(!self.unused.contains_key(&name), "the checkpoint holds {} under two names", shown(name));
            self.unused.insert(name, tensor);
        }
        Ok(())
    }

    /// Reads the tensor that the file has under this name in another way, with the same shape.
    pub fn replace(&mut self, name: &str, change: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
        let stored = self.unused.get(name).copied().flatten().ok_or_else(|| missing_tensor(&shown(name)))?;
        let changed = change(self.replacements.get(stored.name()).unwrap_or(stored))?;
        self.replacements.insert(stored.name().into(), changed);
        Ok(())
    }

    /// The names of the unused entries, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.unused.keys().map(String::as_str)
    }

    /// Takes a tensor of any shape, if it is there.
    pub fn remove(&mut self, name: &str) -> Option<&'a Tensor> {
        self.shape(name)?;
        self.unused.remove(name)?
    }

    /// Refuses the file if any entry is still unused, and otherwise says what was skipped. `explain` gets words for the
    /// unused entries, and makes the message.
    pub fn finish(self, explain: impl FnOnce(String) -> String) -> Result<Vec<String>> {
        let Some((name, tensor)) = self.unused.first_key_value() else { return Ok(self.skipped) };
        let name = shown(tensor.map_or(name.as_str(), Tensor::name));
        let entries = match self.unused.len() - 1 {
            0 => format!("tensor {name}"),
            others => format!("tensor {name} and {others} more"),
        };
        Err(Error::new(explain(entries)))
    }
}

impl Source for Stored<'_> {
    fn shape(&self, name: &str) -> Option<&[usize]> {
        self.unused.get(name)?.map(Tensor::shape)
    }

    fn discard(&mut self, name: &str) {
        self.unused.remove(name);
    }

    fn take(&mut self, name: &str, _: Purpose, shape: &[usize]) -> Result<Tensor> {
        let Some(tensor) = self.unused.remove(name).ok_or_else(|| missing_tensor(name))? else {
            return Err(Error::new(format!("tensor {name} holds integers, not weights: use a float model")));
        };
        ensure!(
            same_but_for_ones(tensor.shape(), shape),
            "tensor {} has shape {:?}, but the config needs {shape:?}: they are not of one model",
            tensor.name(),
            tensor.shape()
        );
        Ok(self.replacements.get(tensor.name()).unwrap_or(tensor).clone())
    }

    fn take_integers(&mut self, name: &str) -> Option<&[u64]> {
        let values = self.integers.remove(name)?;
        self.unused.remove(name);
        Some(values)
    }
}
