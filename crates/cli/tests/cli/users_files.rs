//! No command loses a file of its user's, or leaves one of its own behind.

use crate::support::*;
use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    process::Stdio,
    time::Duration,
};

#[test]
fn no_command_overwrites_what_it_reads() {
    let scratch = Scratch::with_checkpoint("qwen3");
    let folder = scratch.path().to_str().unwrap();
    let inside = |name: &str| format!("{folder}/{name}");
    let notes = scratch.write("notes.md", "The only copy of my notes. ".repeat(200));
    let base = path_text(scratch.unpack("qwen3-q4tp"));
    let skilled = path_text(scratch.unpack("qwen3-skills"));
    let standalone = path_text(scratch.unpack("qwen3-standalone_skill"));
    let lora = Scratch::with_copy_of(&fixture("lora/llama-plain"));
    let lora_file = |name: &str| path_text(lora.path().join(name));
    let embedded = lowbeam("skill", "list", &[&skilled, "--json"]).json()[0]["name"].as_str().unwrap().to_owned();
    let batch = scratch.write("batch.jsonl", r#"{"prompt": "Hi"}"#);
    symlink(&notes, inside("link")).unwrap();
    let contents = || [contents_of(scratch.path()), contents_of(lora.path())];
    let before = contents();
    for mut command in [
        lowbeam("convert", folder, &["--calibrate", &notes, "-o", &notes]),
        lowbeam("convert", folder, &["--calibrate", &inside("link"), "-o", &notes]),
        lowbeam("convert", folder, &["-o", &inside("config.json")]),
        lowbeam("convert", inside("model.safetensors"), &["-o", &inside("./tokenizer.json")]),
        lowbeam("convert", folder, &["-o", &inside("new.SafeTensors")]),
        lowbeam("skill", "create", &[&base, "--from", folder, "-o", &inside("config.json")]),
        lowbeam("skill", "export", &[&skilled, &embedded, "-o", &inside("new.gguf")]),
        lowbeam("bench", &base, &["--trace", &base]),
        lowbeam("bench", folder, &["--trace", &inside("config.json")]),
        lowbeam("bench", &base, &["--skill", &standalone, "--trace", &standalone]),
        lowbeam("bench", folder, &["--skill", &lora_file(""), "--trace", &lora_file("adapter_config.json")]),
        lowbeam("bench", folder, &["--skill", &lora_file(""), "--trace", &lora_file("adapter_model.safetensors")]),
        lowbeam("bench", folder, &["--skill", &lora_file("adapter.gguf"), "--trace", &lora_file("adapter.gguf")]),
        lowbeam(
            "bench",
            folder,
            &["--skill", &lora_file("adapter_model.safetensors"), "--trace", &lora_file("adapter_config.json")],
        ),
        lowbeam("run", folder, &["--batch", &batch, "--resume", &batch]),
    ] {
        command.fails(2);
        assert!(contents() == before, "{command:?}");
    }
    lowbeam("run", folder, &["--batch", &batch, "--resume", &notes]).fails(1);
    assert!(contents() == before);
}

#[test]
fn a_file_of_the_hub_cache_is_never_changed() {
    let scratch = Scratch::new();
    let model = scratch.unpack("qwen3-q4tp");
    let ferry = scratch.unpack("qwen3-standalone_skill");
    let blob = scratch.path().join("models--me--m/blobs/0123");
    let link = scratch.path().join("models--me--m/snapshots/4567/m.cmf");
    fs::create_dir_all(blob.parent().unwrap()).unwrap();
    fs::create_dir_all(link.parent().unwrap()).unwrap();
    fs::copy(&model, &blob).unwrap();
    symlink("../../blobs/0123", &link).unwrap();
    for file in [&blob, &link] {
        assert_has(&lowbeam("skill", "add", &[]).args([file, &ferry]).fails(1), &["Hugging Face cache", "a copy"]);
        assert_has(&lowbeam("convert", &model, &["-o"]).arg(file).fails(1), &["Hugging Face cache"]);
    }
    assert!(link.is_symlink() && fs::read(&link).unwrap() == fs::read(&model).unwrap());
}

#[test]
fn an_edited_file_keeps_its_owner_and_its_mode() {
    let scratch = Scratch::new();
    let model = scratch.unpack("qwen3-q4tp");
    let ferry = scratch.unpack("qwen3-standalone_skill");
    fs::set_permissions(&model, fs::Permissions::from_mode(0o640)).unwrap();
    // Only root may do this; for anyone else the file stays their own.
    let _ = chown(&model, Some(1234), Some(4321));
    let state = || fs::metadata(&model).map(|file| (file.uid(), file.gid(), file.mode())).unwrap();
    let before = state();
    lowbeam("skill", "add", &[]).args([&model, &ferry]).succeeds();
    lowbeam("skill", "remove", &[]).arg(&model).arg("ferry").succeeds();
    lowbeam("convert", fixture("hf/qwen3"), &["-o"]).arg(&model).succeeds();
    assert_eq!(state(), before);
}

#[test]
fn every_catchable_signal_removes_the_partial_file() {
    let slow_conversion = ["--calibrate", "self", "--calibration-tokens", "1000000", "-t", "1", "-o"];
    let slow_benchmark = ["-p", "0", "-n", "400", "-r", "10000", "-t", "1", "--device", "cpu", "--trace"];
    for (signal, number) in [("HUP", 1), ("INT", 2), ("QUIT", 3), ("ALRM", 14), ("TERM", 15)] {
        for (name, args) in [("convert", &slow_conversion[..]), ("bench", &slow_benchmark)] {
            let scratch = Scratch::new();
            let mut command = lowbeam(name, fixture("hf/qwen3"), args);
            let mut child = command.arg(scratch.path().join("out")).stderr(Stdio::null()).spawn().unwrap();
            while files_in(scratch.path()).is_empty() {
                std::thread::sleep(Duration::from_millis(1));
            }
            send_signal(signal, &child);
            // A test that runs in the background passes on that some signals are to be ignored.
            std::thread::sleep(Duration::from_millis(100));
            if child.try_wait().unwrap().is_none() {
                send_signal("TERM", &child);
            }
            let code = child.wait().unwrap().code().unwrap();
            assert!([128 + number, 143].contains(&code) && files_in(scratch.path()).is_empty(), "{name}, {signal}");
        }
    }
}
