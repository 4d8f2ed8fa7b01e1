//! Finds the one model in a folder.

use crate::{Checkpoint, Fault, InFile, Result, hugging_face, shards::ShardName, sniff::PYTORCH_REMEDY};
use lowbeam_codec::printable;
use lowbeam_error::Remedy;
use std::{collections::BTreeSet, io, path::Path};

pub(crate) fn open(folder: &Path) -> Result<Checkpoint> {
    if let Some(checkpoint) = hugging_face::open_folder(folder)? {
        return Ok(checkpoint);
    }
    let names = entry_names(folder).in_file(folder)?;
    let mut models: Vec<&str> = names.iter().map(String::as_str).collect();
    models.retain(|name| looks_like_a_model(name) && !folder.join(name).is_dir());
    // The shards of a set sort next to each other, and count as one model.
    models.dedup_by(|a, b| match (ShardName::parse(a), ShardName::parse(b)) {
        (Some(a), Some(b)) => a.is_in_same_set(&b),
        _ => false,
    });
    match models[..] {
        [name] => Checkpoint::open(&folder.join(name)),
        [] if names.contains(hugging_face::ADAPTER_CONFIG) => {
            Err(Fault::new("this is an adapter, not a model").in_file(folder).with_remedies(&[Remedy::LoadAsSkill]))
        }
        [] => Err(why_there_is_no_model(&names).in_file(folder)),
        _ => {
            let listed = printable(&models.join(", "));
            Err(Fault(format!("this folder has several models; give the path of one of {listed}")).in_file(folder))
        }
    }
}

fn entry_names(folder: &Path) -> io::Result<BTreeSet<String>> {
    folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

fn looks_like_a_model(name: &str) -> bool {
    // Hidden files, vision projectors and adapters lie beside models without being one.
    let is_companion = name.starts_with('.') || name.contains("mmproj") || name.starts_with("adapter_model.");
    has_extension(name, &["safetensors", "gguf", "cmf"]) && !is_companion
}

fn has_extension(name: &str, extensions: &[&str]) -> bool {
    name.rsplit_once('.').is_some_and(|(_, found)| extensions.iter().any(|wanted| found.eq_ignore_ascii_case(wanted)))
}

/// Says what the folder has in place of a model that can be read.
fn why_there_is_no_model(names: &BTreeSet<String>) -> Fault {
    if names.iter().any(|name| has_extension(name, &["bin", "pt", "pth"])) {
        Fault(format!("the model here is a PyTorch pickle, which is not read; {PYTORCH_REMEDY}"))
    } else if names.iter().any(|name| name.ends_with(".cmf.gz") || name.ends_with(".gguf.gz")) {
        Fault::new("the model here is a gzip file; decompress it with `gunzip`")
    } else {
        Fault::new("this folder has no .safetensors, .gguf or .cmf file; check the path, or download the weights")
    }
}
