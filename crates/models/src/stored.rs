//! A checkpoint's tensors, with an account of each: used, knowingly skipped, or a reason to refuse the file.

use crate::{
    Error, Result, shown,
    weights::{Part, Source},
};
use lowbeam_codec::Tensor;
use lowbeam_format::Checkpoint;
use lowbeam_plan::ensure;
use std::collections::BTreeMap;

/// The entries not yet used or skipped. Tables that are not weights have no tensor.
pub struct Stored<'a> {
    left: BTreeMap<String, Option<&'a Tensor>>,
    skipped: Vec<String>,
}

impl<'a> Stored<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Self {
        let tensors = checkpoint.tensors.iter().map(|(name, tensor)| (name.clone(), Some(tensor)));
        let tables = checkpoint.tables.iter().map(|name| (name.clone(), None));
        Self { left: tensors.chain(tables).collect(), skipped: Vec::new() }
    }

    /// Knowingly leaves out the entries whose names match, if there are any.
    pub fn skip(&mut self, what: &str, matches: impl Fn(&str) -> bool) {
        let before = self.left.len();
        self.left.retain(|name, _| !matches(name));
        match before - self.left.len() {
            0 => {}
            1 => self.note(format!("{what} (1 tensor)")),
            count => self.note(format!("{what} ({count} tensors)")),
        }
    }

    /// The same for entries that are used elsewhere.
    pub fn ignore(&mut self, matches: impl Fn(&str) -> bool) {
        self.left.retain(|name, _| !matches(name));
    }

    fn note(&mut self, what: String) {
        self.skipped.push(what);
    }

    /// Replaces the start of every name that has it.
    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        for (name, tensor) in std::mem::take(&mut self.left) {
            let name = name.strip_prefix(from).map(|rest| format!("{to}{rest}")).unwrap_or(name);
            ensure!(!self.left.contains_key(&name), "the checkpoint holds {} under two names", shown(name));
            self.left.insert(name, tensor);
        }
        Ok(())
    }

    /// Whether some name ends so.
    pub fn any(&self, ending: &str) -> bool {
        self.left.keys().any(|name| name.ends_with(ending))
    }

    /// Takes a tensor of any shape, if it is there.
    pub fn remove(&mut self, name: &str) -> Option<&'a Tensor> {
        self.shape(name)?;
        self.left.remove(name)?
    }

    /// Refuses whatever is left, and otherwise says what was skipped.
    pub fn finish(self, family: &str) -> Result<Vec<String>> {
        self.finish_with(|tensors| {
            format!(
                "{tensors} would go unused: the file is a variant of {family} that lowbeam does not support, or its \
                 config belongs to another model"
            )
        })
    }

    pub fn finish_with(self, message: impl FnOnce(String) -> String) -> Result<Vec<String>> {
        let Some((name, tensor)) = self.left.first_key_value() else { return Ok(self.skipped) };
        let name = shown(tensor.map_or(name.as_str(), Tensor::name));
        let others = if self.left.len() > 1 { format!(" and {} more", self.left.len() - 1) } else { String::new() };
        Err(Error::new(message(format!("tensor {name}{others}"))))
    }
}

impl Source for Stored<'_> {
    fn shape(&self, name: &str) -> Option<&[usize]> {
        self.left.get(name)?.map(Tensor::shape)
    }

    fn take(&mut self, name: &str, _: Part, shape: &[usize]) -> Result<Tensor> {
        let entry = self.left.remove(name).ok_or_else(|| missing(name))?;
        let tensor =
            entry.ok_or_else(|| Error::new(format!("tensor {name} holds integers, not weights: use a float model")))?;
        // Formats differ in whether they keep a dimension of 1.
        let long = |size: &&usize| **size != 1;
        let fits = tensor.shape().iter().filter(long).eq(shape.iter().filter(long));
        let (name, found) = (tensor.name(), tensor.shape());
        ensure!(fits, "tensor {name} has shape {found:?}, but the config needs {shape:?}: they are not of one model");
        Ok(tensor.clone())
    }
}

pub fn missing(name: &str) -> Error {
    Error::new(format!("the checkpoint lacks tensor {name}: it is incomplete, or its config belongs to another model"))
}
