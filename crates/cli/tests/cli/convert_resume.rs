//! A calibrated conversion that is interrupted, and run again.

use crate::{
    convert::{out, sample_text},
    support::*,
};
use lowbeam::{Cancel, Conversion, Converter, ErrorKind};
use std::{
    fs,
    path::{Path, PathBuf},
};

fn folder_of(output: &Path) -> PathBuf {
    output.with_added_extension("lowbeam-resume")
}

fn calibrated(scratch: &Scratch) -> Converter {
    Converter::new().calibrate(fs::read_to_string(sample_text(scratch, 0)).unwrap()).calibration_tokens(1024)
}

/// Cancels a conversion once four fifths of the weights are written.
fn interrupt(converter: Converter, model: &Path, output: &Path) {
    let cancel = Cancel::new();
    let result = converter.cancel(cancel.clone()).prepare(model, output).unwrap().run(|stage, done, total| {
        if stage == "converting" && 5 * done > 4 * total {
            cancel.cancel();
        }
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Cancelled);
    assert!(folder_of(output).is_dir() && !output.exists());
}

/// What a conversion said, with the name of each stage, and the bytes that it wrote. It removes the file.
fn finish(conversion: Conversion, output: &Path) -> (String, Vec<u8>) {
    let mut said = conversion.notes().join("\n");
    let converted = conversion.run(|stage, _, total| said += &format!("\nstage {stage} of {total}")).unwrap();
    let bytes = fs::read(output).unwrap();
    fs::remove_file(output).unwrap();
    assert!(!folder_of(output).exists());
    (said + &converted.notes.concat(), bytes)
}

#[test]
fn an_interrupted_conversion_resumes_to_the_same_bytes() {
    type Options = fn(Converter) -> Converter;
    let cases: [(&str, &str, Options); 3] = [
        ("hf/qwen3", "own-text.cmf", |converter| converter.calibrate_on_self().size(230_000)),
        ("hf/qwen3_moe", "experts.gguf", |converter| converter),
        ("hf/gemma4", "shared-kv.cmf", |converter| converter),
    ];
    let scratch = Scratch::new();
    for (model, name, with_options) in cases {
        let model = fixture(model);
        let output = scratch.path().join(name);
        let converter = || with_options(calibrated(&scratch));
        let (said, expected) = finish(converter().prepare(&model, &output).unwrap(), &output);
        assert!(said.contains("can resume") && !said.contains("resuming"), "{said}");

        interrupt(converter(), &model, &output);
        let (said, bytes) = finish(converter().prepare(&model, &output).unwrap(), &output);
        assert_has(&said, &["resuming the interrupted conversion", "stage resuming"]);
        for repeated in ["stage resuming of 1\n", "surveying", "writing a text", "damaged"] {
            assert!(!said.contains(repeated), "{name}: {said}");
        }
        assert!(bytes == expected, "{name}");
    }
}

#[test]
fn work_that_is_damaged_or_from_another_conversion_is_done_again() {
    let scratch = Scratch::with_checkpoint("qwen3");
    let model = scratch.path();
    let output = out(&scratch);
    let prepare = |converter: Converter| converter.prepare(model, &output).unwrap();
    let (_, expected) = finish(prepare(calibrated(&scratch)), &output);
    for name in ["block-1.saved", "position.saved"] {
        interrupt(calibrated(&scratch), model, &output);
        let path = folder_of(&output).join(name);
        let mut saved = fs::read(&path).unwrap();
        saved[999] ^= 1;
        fs::write(path, saved).unwrap();
        let (said, bytes) = finish(prepare(calibrated(&scratch)), &output);
        assert!(said.contains("was damaged") && bytes == expected, "{name}: {said}");
    }

    interrupt(calibrated(&scratch), model, &output);
    let other_text = fs::read_to_string(sample_text(&scratch, 7)).unwrap();
    for other in [calibrated(&scratch).calibrate(other_text), calibrated(&scratch).size(300_000)] {
        assert_has(&prepare(other).notes().concat(), &["will be replaced"]);
    }
    assert_has(&prepare(Converter::new()).notes().concat(), &["out.cmf.lowbeam-resume holds", "MB", "delete"]);

    let first = prepare(calibrated(&scratch));
    assert_has(&first.notes().concat(), &["resuming"]);
    let refusal = calibrated(&scratch).prepare(model, &output).unwrap_err();
    assert_has(&refusal.to_string(), &["another conversion is writing"]);
    drop(first);

    scratch.edit_weights("layers.0.mlp.up_proj.weight", |_, weight| -weight);
    let (said, bytes) = finish(prepare(calibrated(&scratch)), &output);
    assert!(said.contains("will be replaced") && !said.contains("resuming") && bytes != expected, "{said}");
}

#[test]
fn a_killed_conversion_resumes_and_leaves_only_the_model() {
    let texts = Scratch::new();
    let scratch = Scratch::new();
    let args = ["--calibrate", &sample_text(&texts, 0), "--threads", "1"];
    let command = || crate::convert::convert(fixture("hf/qwen3"), &scratch, &args);
    // A conversion that ends before it can be killed is tried again.
    while !folder_of(&out(&scratch)).exists() || out(&scratch).exists() {
        let _ = fs::remove_file(out(&scratch));
        let mut child = command().stderr(std::process::Stdio::null()).spawn().unwrap();
        while !folder_of(&out(&scratch)).join("position.saved").exists() {
            if let Some(status) = child.try_wait().unwrap() {
                assert!(status.success());
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        child.kill().unwrap();
        child.wait().unwrap();
    }
    assert_eq!(files_in(scratch.path()).len(), 2, "the saved work, and the half-written model");
    assert_has(&command().succeeds().stderr, &["note: resuming", "resuming: 100%"]);
    assert_eq!(files_in(scratch.path()), [out(&scratch)]);
}
