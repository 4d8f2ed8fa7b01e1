//! Finds the one model in a folder.

use crate::{Checkpoint, Fault, InFile, Result, hugging_face, parts::Place, sniff::PYTORCH_REMEDY};
use lowbeam_codec::printable;
use std::{collections::BTreeSet, io, path::Path};

pub(crate) fn open(folder: &Path) -> Result<Checkpoint> {
    if let Some(checkpoint) = hugging_face::open_folder(folder)? {
        return Ok(checkpoint);
    }
    let entries = folder.read_dir().in_file(folder)?;
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let names = names.collect::<io::Result<BTreeSet<String>>>().in_file(folder)?;
    let has_extension = |name: &str, wanted: &[&str]| {
        name.rsplit_once('.').is_some_and(|(_, found)| wanted.iter().any(|wanted| found.eq_ignore_ascii_case(wanted)))
    };
    // Hidden files, vision projectors and adapters lie beside models without being one.
    let aside = |name: &str| name.starts_with('.') || name.contains("mmproj") || name.starts_with("adapter_model.");
    let mut models: Vec<&str> = names.iter().map(String::as_str).collect();
    models.retain(|name| {
        has_extension(name, &["safetensors", "gguf", "cmf"]) && !aside(name) && !folder.join(name).is_dir()
    });
    models.dedup_by_key(|name| match Place::of(Path::new(name)) {
        Some(Place { no, .. }) => name.replace(&format!("-{no:05}-of-"), "-of-"),
        None => name.to_string(),
    });
    let message = match models[..] {
        [name] => return Checkpoint::open(&folder.join(name)),
        [] if names.contains("adapter_config.json") => {
            let error = Fault("this is an adapter, not a model".into()).at(folder);
            return Err(error.with_remedies(&[lowbeam_error::Remedy::LoadAsSkill]));
        }
        [] if names.iter().any(|name| has_extension(name, &["bin", "pt", "pth"])) => {
            format!("the model here is a PyTorch pickle, which is not read; {PYTORCH_REMEDY}")
        }
        [] if names.iter().any(|name| name.ends_with(".cmf.gz") || name.ends_with(".gguf.gz")) => {
            "the model here is a gzip file; decompress it with `gunzip`".into()
        }
        [] => "this folder has no .safetensors, .gguf or .cmf file; check the path, or download the weights".into(),
        _ => format!("this folder has several models; give the path of one of {}", printable(&models.join(", "))),
    };
    Err(Fault(message).at(folder))
}
