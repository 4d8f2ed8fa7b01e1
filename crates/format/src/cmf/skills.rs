//! CMF skills: whole tensors that replace some of a model's.
//!
//! A skill lies either inside the model's file, where its tensors are named `skill.ID.NAME`, or in a file of its own,
//! where they have the names of the tensors that they replace. The header's `skills` has a record of each.

use super::{
    VERSION, hex,
    write::{CmfWriter, tokenizer_section},
};
use crate::{Checkpoint, Fault, Format, InFile, Result, damaged, ensure, partial::check_outside_hub_cache};
use lowbeam_codec::{Tensor, printable};
use serde_json::{Value, json};
use std::{
    collections::BTreeSet,
    fs::{File, Metadata},
    path::Path,
};

const MAX_ID_LEN: usize = 64;

impl Checkpoint {
    /// The ids of the skills in a CMF file.
    pub fn skills(&self) -> Vec<&str> {
        self.skill_records().iter().filter_map(|record| record["id"].as_str()).collect()
    }

    /// The tensors of one skill, under the names of the tensors that they replace.
    pub fn skill_tensors(&self, id: &str) -> Result<Vec<Tensor>> {
        self.check_has_skill(id).in_file(self.path())?;
        let prefix = if self.is_skill() { String::new() } else { tensor_prefix(id) };
        let without_prefix = |(name, tensor): (&String, &Tensor)| Some(tensor.renamed(name.strip_prefix(&prefix)?));
        Ok(self.tensors.iter().filter_map(without_prefix).collect())
    }

    /// Refuses a model that this standalone skill was not made for.
    pub fn check_base(&self, base: &Checkpoint) -> Result<()> {
        self.check_was_made_for(base).in_file(self.path())
    }

    /// Starts a standalone skill for this model, with room for tensors of these names.
    pub fn create_skill(&self, path: &Path, id: &str, names: &[&str]) -> Result<CmfWriter> {
        self.check_can_be_base().in_file(self.path())?;
        let mut record = skill_record(id, names).in_file(path)?;
        if self.has_file(path) {
            return Err(Fault::new("this is the base itself; give the skill a file of its own").in_file(path));
        }
        record["base_dir_hash"] = hex(self.lineage.directory_hash).into();
        record["base_arch"] = self.config["arch"]["arch_name"].clone();
        let header = json!({
            "format": "cmf",
            "version": VERSION,
            "arch": self.config["arch"],
            "quant_type": self.config["quant_type"],
            "provenance": {"tool": "lowbeam skill"},
            "skills": [record],
        });
        CmfWriter::with_json_header(path, header, Vec::new(), names.iter().copied()).in_file(path)
    }

    /// Opens a model whose skills are to change, and locks its file. Others who do that wait until the returned `File`
    /// is dropped.
    pub fn lock(path: &Path) -> Result<(Checkpoint, File)> {
        check_outside_hub_cache(path).map_err(|error| Fault(error.to_string())).in_file(path)?;
        let path = &path.canonicalize().in_file(path)?;
        loop {
            Checkpoint::open(path)?.check_can_be_rewritten(path).in_file(path)?;
            let lock = File::open(path).in_file(path)?;
            // On Windows a lock would keep this process from reading the file too.
            if cfg!(unix) {
                lock.lock().in_file(path)?;
            }
            // Whoever held the lock may have put a new file in its place, and then that one must be locked.
            if is_same_file(&lock.metadata().in_file(path)?, &path.metadata().in_file(path)?) {
                return Ok((Checkpoint::open(path)?, lock));
            }
        }
    }

    /// Replaces the model's file by one that also has this skill.
    pub fn add_skill(self, id: &str, skill_tensors: &[Tensor]) -> Result<()> {
        if self.skills().contains(&id) {
            let fault = Fault(format!("it has a skill {id} already; remove that, or choose another name"));
            return Err(fault.in_file(self.path()));
        }
        let names: Vec<&str> = skill_tensors.iter().map(Tensor::name).collect();
        let mut records = self.skill_records().to_vec();
        records.push(skill_record(id, &names).in_file(self.path())?);

        let prefix = tensor_prefix(id);
        let mut tensors: Vec<Tensor> = self.tensors.values().cloned().collect();
        tensors.extend(skill_tensors.iter().map(|tensor| tensor.renamed(format!("{prefix}{}", tensor.name()))));
        self.rewrite(records, tensors)
    }

    /// Replaces the model's file by one without this skill.
    pub fn remove_skill(self, id: &str) -> Result<()> {
        self.check_has_skill(id).in_file(self.path())?;
        let mut records = self.skill_records().to_vec();
        records.retain(|record| record["id"] != id);

        let prefix = tensor_prefix(id);
        let tensors = self.tensors.values().filter(|tensor| !tensor.name().starts_with(&prefix)).cloned().collect();
        self.rewrite(records, tensors)
    }

    /// Replaces the model's file by one with these records of skills and these tensors.
    fn rewrite(self, records: Vec<Value>, tensors: Vec<Tensor>) -> Result<()> {
        let path = self.path();
        let mut header = self.config.clone();
        self.lineage.record_in(&mut header);
        header["skills"] = records.into();
        let tokenizer = tokenizer_section(&self.text).in_file(path)?;
        let names = tensors.iter().map(Tensor::name);
        let mut writer = CmfWriter::with_json_header(path, header, tokenizer, names).in_file(path)?;
        for tensor in &tensors {
            writer.add(tensor)?;
        }
        // Windows does not replace a file that is mapped.
        drop(tensors);
        drop(self);
        writer.finish()?;
        Ok(())
    }

    /// The file that has the header.
    fn path(&self) -> &Path {
        &self.files[0]
    }

    fn skill_records(&self) -> &[Value] {
        match self.config["skills"].as_array() {
            Some(records) if self.format == Format::Cmf => records,
            _ => &[],
        }
    }

    fn check_has_skill(&self, id: &str) -> Result<(), Fault> {
        let ids = self.skills();
        let known = if ids.is_empty() { "none".into() } else { printable(&ids.join(", ")) };
        ensure!(ids.contains(&id), "there is no skill {} in it; it has {known}", printable(id));
        Ok(())
    }

    fn check_was_made_for(&self, base: &Checkpoint) -> Result<(), Fault> {
        let [record] = self.skill_records() else { damaged!("a skill's file must have one skill") };
        let wanted_hash = &record["base_dir_hash"];
        ensure!(
            base.format == Format::Cmf && base.lineage.directory_hashes(&base.config).contains(wanted_hash),
            "skill {} is for another base: a CMF file with the directory hash {}; use that file, or create the skill \
             again",
            printable(record["id"].as_str().unwrap_or_default()),
            printable(&wanted_hash.to_string())
        );
        Ok(())
    }

    fn check_can_be_base(&self) -> Result<(), Fault> {
        ensure!(self.format == Format::Cmf, "only CMF files have such skills; make one with `lowbeam convert`");
        ensure!(!self.is_skill(), "this is a skill, not a model; give its base");
        Ok(())
    }

    /// A rewrite makes a single file, and would lose any integer tables.
    fn check_can_be_rewritten(&self, path: &Path) -> Result<(), Fault> {
        self.check_can_be_base()?;
        ensure!(
            self.files == [path] && self.tables.is_empty(),
            "skills go only into a model in one file; make that with `lowbeam convert`"
        );
        Ok(())
    }
}

/// What the names of a skill's tensors start with inside a model's file.
fn tensor_prefix(id: &str) -> String {
    format!("skill.{id}.")
}

/// The header's record of a skill that replaces the tensors with these names.
fn skill_record(id: &str, names: &[&str]) -> Result<Value, Fault> {
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "_-".contains(character);
    ensure!(
        (1..=MAX_ID_LEN).contains(&id.len()) && id.chars().all(is_allowed),
        "a skill's name must be 1 to {MAX_ID_LEN} of A-Z, a-z, 0-9, _ and -, not \"{}\"",
        printable(id)
    );
    let layers: BTreeSet<u32> = names.iter().filter_map(|name| layer_of_tensor(name)).collect();
    Ok(json!({"id": id, "layers": layers}))
}

fn layer_of_tensor(name: &str) -> Option<u32> {
    let (layer, _) = name.strip_prefix("model.layers.")?.split_once('.')?;
    layer.parse().ok()
}

/// Compares by size and times, since the standard library has no portable identity of a file.
fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    a.len() == b.len() && a.modified().ok() == b.modified().ok() && a.created().ok() == b.created().ok()
}
