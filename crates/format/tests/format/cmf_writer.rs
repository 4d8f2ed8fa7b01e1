//! The CMF writer: the mark of a file that only lowbeam reads, and the check before a file gets its name.

use crate::Folder;
use lowbeam_codec::{Codec, Tensor};
use lowbeam_format::{Checkpoint, CmfHeader, CmfWriter, Error, Format, SOURCE_CONFIG_KEY, TextAssets};
use serde_json::{Value, json};
use std::{fs, path::Path};

const WEIGHTS: [f32; 4] = [1.0, 2.0, 3.0, 4.0];

fn tensor() -> Tensor {
    Tensor::from_f32("w", vec![2, 2], &WEIGHTS)
}

/// A writer that has been given its one tensor.
fn filled_writer(path: &Path, arch: &Value) -> CmfWriter {
    let header = CmfHeader { arch, codec: Codec::F32, provenance: json!({}), text: &TextAssets::default() };
    let mut writer = CmfWriter::create(path, header, ["w"].into_iter()).unwrap();
    writer.add(&tensor()).unwrap();
    writer
}

/// Whether feature bit 31 is set. The features are the little-endian `u32` at byte 12.
fn is_for_lowbeam_only(path: &Path) -> bool {
    fs::read(path).unwrap()[15] & 0x80 != 0
}

fn file_count(folder: &Folder) -> usize {
    folder.path().read_dir().unwrap().count()
}

#[test]
fn a_source_config_marks_a_model_and_its_skills_as_for_lowbeam_only() {
    for (arch, marked) in [(json!({"arch_name": "llama"}), false), (json!({SOURCE_CONFIG_KEY: {"n_layer": 2}}), true)] {
        let folder = Folder::new();
        let model_path = folder.path().join("model.cmf");
        filled_writer(&model_path, &arch).finish().unwrap();
        assert_eq!(is_for_lowbeam_only(&model_path), marked);
        let model = Checkpoint::open(&model_path).unwrap();
        assert_eq!(model.config["arch"], arch);

        let skill_path = folder.path().join("skill.cmf");
        let mut skill = model.create_skill(&skill_path, "poems", &["w"]).unwrap();
        skill.add(&tensor()).unwrap();
        skill.finish().unwrap();
        assert_eq!(is_for_lowbeam_only(&skill_path), marked);
        assert!(Checkpoint::open(&skill_path).unwrap().is_skill());

        model.add_skill("poems", &[tensor()]).unwrap();
        assert_eq!(is_for_lowbeam_only(&model_path), marked);
    }
}

#[test]
fn a_checked_file_gets_its_name_after_the_check() {
    let folder = Folder::new();
    let path = folder.write("model.cmf", "old");
    let mut was_checked = false;
    let size = filled_writer(&path, &json!({})).finish_checked(|written| {
        assert_eq!(written.format, Format::Cmf);
        assert_eq!(written.tensors["w"].to_f32()?, WEIGHTS);
        assert_eq!(fs::read(&path).unwrap(), b"old");
        was_checked = true;
        Ok(())
    });
    assert!(was_checked);
    assert_eq!(size.unwrap(), path.metadata().unwrap().len());
    assert_eq!(folder.open().tensors["w"].to_f32().unwrap(), WEIGHTS);
    assert_eq!(file_count(&folder), 1);
}

#[test]
fn a_failed_check_leaves_nothing_and_spares_the_old_file() {
    let folder = Folder::new();
    let path = folder.path().join("model.cmf");
    let fail = || filled_writer(&path, &json!({})).finish_checked(|_| Err(Error::new("it is wrong"))).unwrap_err();
    assert_eq!(fail().to_string(), "it is wrong");
    assert_eq!(file_count(&folder), 0);

    folder.write("model.cmf", "old");
    fail();
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(file_count(&folder), 1);
}
