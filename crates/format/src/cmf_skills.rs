//! CMF skills: whole replacement tensors, inside a model's file as `skill.ID.NAME`, or in a file of their own.

use crate::{Checkpoint, CmfWriter, Fault, Format, InFile, Result, Vocabulary, ensure, hash64};
use lowbeam_codec::{Tensor, printable};
use serde_json::{Value, json};
use std::{collections::BTreeSet, fs::File, path::Path};

const MAX_ID_LEN: usize = 64;
/// In `provenance`: what [`Lineage`] needs of the file's earlier states.
const EARLIER: &str = "lowbeam_earlier";

/// A standalone skill names its base by the hash of that file's directory, which adding or removing a skill changes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lineage {
    pub(crate) directory: u64,
    weights: u64,
}

impl Lineage {
    pub(crate) fn note(&mut self, name: &str, payload_hash: u64) {
        if !name.starts_with("skill.") {
            self.weights ^= hash64(&[name.as_bytes(), &payload_hash.to_le_bytes()].concat());
        }
    }
}

fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}

impl Checkpoint {
    /// The ids of the skills in a CMF file.
    pub fn skills(&self) -> Vec<&str> {
        self.records().iter().filter_map(|record| record["id"].as_str()).collect()
    }

    /// One of them, under the names of the tensors that it replaces.
    pub fn skill_tensors(&self, id: &str) -> Result<Vec<Tensor>> {
        self.check_has(id).in_file(&self.files[0])?;
        let prefix = if self.is_skill() { String::new() } else { format!("skill.{id}.") };
        Ok(self.tensors.iter().filter_map(|(name, tensor)| Some(tensor.renamed(name.strip_prefix(&prefix)?))).collect())
    }

    /// Refuses a model that this standalone skill was not made for.
    pub fn check_base(&self, base: &Checkpoint) -> Result<()> {
        let check = || {
            let [record] = self.records() else { return Err(Fault::damage("a skill's file must have one skill")) };
            let (id, wanted) = (printable(record["id"].as_str().unwrap_or_default()), &record["base_dir_hash"]);
            ensure!(
                base.format == Format::Cmf && base.directory_hashes().contains(wanted),
                "skill {id} is for another base: a CMF file with the directory hash {}; use that file, or create the skill again",
                printable(&wanted.to_string())
            );
            Ok::<_, Fault>(())
        };
        check().in_file(&self.files[0])
    }

    /// Starts a standalone skill for this file, with room for tensors of these names.
    pub fn create_skill(&self, path: &Path, id: &str, names: &[&str]) -> Result<CmfWriter> {
        self.check_is_base().in_file(&self.files[0])?;
        let mut record = record(id, names).in_file(path)?;
        record["base_dir_hash"] = hex(self.lineage.directory).into();
        record["base_arch"] = self.config["arch"]["arch_name"].clone();
        let header = json!({
            "format": "cmf",
            "version": 2,
            "arch": self.config["arch"],
            "quant_type": self.config["quant_type"],
            "provenance": {"tool": "lowbeam skill"},
            "skills": [record],
        });
        let is_base =
            |file: &Path| path.canonicalize().is_ok_and(|own| file.canonicalize().is_ok_and(|base| base == own));
        if self.files.iter().any(|file| is_base(file)) {
            return Err(Fault("this is the base itself; give the skill a file of its own".into()).at(path));
        }
        CmfWriter::with_header(path, header, Vec::new(), names.iter().copied())
    }

    /// Opens a file whose skills are to change. Others who do that wait until the lock is dropped.
    pub fn lock(path: &Path) -> Result<(Checkpoint, File)> {
        crate::partial::check_outside_hub_cache(path).map_err(|error| Fault(error.to_string())).in_file(path)?;
        let path = &path.canonicalize().in_file(path)?;
        let stamp = |found: std::fs::Metadata| (found.len(), found.modified().ok(), found.created().ok());
        loop {
            Checkpoint::open(path)?.check_is_whole(path).in_file(path)?;
            let lock = File::open(path).in_file(path)?;
            // On Windows a lock would keep this process from reading the file too.
            if cfg!(unix) {
                lock.lock().in_file(path)?;
            }
            // Whoever held the lock may have put a new file in its place.
            if stamp(lock.metadata().in_file(path)?) == stamp(path.metadata().in_file(path)?) {
                return Ok((Checkpoint::open(path)?, lock));
            }
        }
    }

    /// Replaces the file by one that also has this skill.
    pub fn add_skill(self, id: &str, tensors: &[Tensor]) -> Result<()> {
        let added = || {
            ensure!(!self.skills().contains(&id), "it has a skill {id} already; remove that, or choose another name");
            record(id, &tensors.iter().map(Tensor::name).collect::<Vec<_>>())
        };
        let records = self.records().iter().cloned().chain([added().in_file(&self.files[0])?]).collect();
        let added = tensors.iter().map(|tensor| tensor.renamed(format!("skill.{id}.{}", tensor.name())));
        let tensors = self.tensors.values().cloned().chain(added).collect();
        self.rewrite(records, tensors)
    }

    /// Replaces the file by one without it.
    pub fn remove_skill(self, id: &str) -> Result<()> {
        self.check_has(id).in_file(&self.files[0])?;
        let (prefix, mut records) = (format!("skill.{id}."), self.records().to_vec());
        records.retain(|record| record["id"] != id);
        let tensors = self.tensors.values().filter(|tensor| !tensor.name().starts_with(&prefix)).cloned().collect();
        self.rewrite(records, tensors)
    }

    fn rewrite(self, records: Vec<Value>, tensors: Vec<Tensor>) -> Result<()> {
        let (path, mut header) = (self.files[0].clone(), self.config.clone());
        if !header["provenance"].is_object() {
            header["provenance"] = json!({});
        }
        header["provenance"][EARLIER] =
            json!({"weights": hex(self.lineage.weights), "directories": self.directory_hashes()});
        header["skills"] = records.into();
        let tokenizer =
            if let Some(Vocabulary::Json(text)) = &self.text.vocabulary { text.as_bytes().into() } else { Vec::new() };
        let mut writer = CmfWriter::with_header(&path, header, tokenizer, tensors.iter().map(Tensor::name))?;
        tensors.iter().try_for_each(|tensor| writer.add(tensor))?;
        // Windows does not replace a file that is mapped.
        drop((self, tensors));
        writer.finish().map(drop)
    }

    fn records(&self) -> &[Value] {
        self.config["skills"].as_array().filter(|_| self.format == Format::Cmf).map_or(&[], Vec::as_slice)
    }

    /// Its own, after those that it had with the same weights and other skills.
    fn directory_hashes(&self) -> Vec<Value> {
        let (earlier, own) = (&self.config["provenance"][EARLIER], Value::from(hex(self.lineage.directory)));
        let hashes = earlier["directories"].as_array().filter(|_| earlier["weights"] == hex(self.lineage.weights));
        hashes.into_iter().flatten().filter(|&hash| *hash != own).chain([&own]).cloned().collect()
    }

    fn check_has(&self, id: &str) -> Result<(), Fault> {
        let ids = self.skills();
        let known = if ids.is_empty() { "none".into() } else { printable(&ids.join(", ")) };
        ensure!(ids.contains(&id), "there is no skill {} in it; it has {known}", printable(id));
        Ok(())
    }

    fn check_is_base(&self) -> Result<(), Fault> {
        ensure!(self.format == Format::Cmf, "only CMF files have such skills; make one with `lowbeam convert`");
        ensure!(!self.is_skill(), "this is a skill, not a model; give its base");
        Ok(())
    }

    fn check_is_whole(&self, path: &Path) -> Result<(), Fault> {
        self.check_is_base()?;
        let whole = self.files == [path] && self.tables.is_empty();
        ensure!(whole, "skills go only into a model in one file; make that with `lowbeam convert`");
        Ok(())
    }
}

fn record(id: &str, names: &[&str]) -> Result<Value, Fault> {
    let legal =
        (1..=MAX_ID_LEN).contains(&id.len()) && id.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    ensure!(legal, "a skill's name must be 1 to {MAX_ID_LEN} of A-Z, a-z, 0-9, _ and -, not \"{}\"", printable(id));
    let layer = |name: &&str| name.strip_prefix("model.layers.")?.split_once('.')?.0.parse().ok();
    Ok(json!({"id": id, "layers": names.iter().filter_map(layer).collect::<BTreeSet<u32>>()}))
}
