//! `lowbeam skill`.

use crate::{skills::assert_results, support::*};
use std::{
    ffi::OsStr,
    fs,
    path::Path,
    process::{Command, Stdio},
};

fn skill(action: &str, args: &[&dyn AsRef<OsStr>]) -> Command {
    let mut command = lowbeam("skill", action, &[]);
    command.args(args);
    command
}

/// The names of the skills in a file.
fn names(file: &Path) -> Vec<String> {
    let skills = skill("list", &[&file, &"--json"]).json();
    skills.as_array().unwrap().iter().map(|skill| skill["name"].as_str().unwrap().into()).collect()
}

#[test]
fn a_skill_keeps_what_was_tuned_and_gives_the_logits_of_the_fine_tune() {
    for (family, matrix) in
        [("qwen3", "layers.1.mlp.down_proj.weight"), ("qwen3_5", "0.linear_attn.in_proj_qkv.weight")]
    {
        let scratch = Scratch::new();
        let tuned = Scratch::with_checkpoint(family);
        let base = scratch.path().join("base.cmf");
        let made = scratch.path().join("law.skill.cmf");
        tuned.edit_weights(matrix, |index, weight| weight + 0.02 * (index % 7) as f32 - 0.06);
        tuned.edit_weights("1.post_attention_layernorm.weight", |_, weight| weight + 0.25);
        let mut record = read_json(&tuned.path().join("expected.json"));
        let results = logits(tuned.path(), &record, &["--device", "reference"]).json();
        for key in ["last_logits", "logsumexp"] {
            record[key] = results[key].clone();
        }
        for codec in ["q4tp", "q8_2f", "bf16"] {
            lowbeam("convert", fixture("hf").join(family), &["--codec", codec, "-o"]).arg(&base).succeeds();
            let said = skill("create", &[&base, &"--from", &tuned.path(), &"-o", &made]).succeeds().stdout;
            assert_has(&said, &["skill law", "in 2 tensors"]);
        }
        let got = logits(&base, &record, &["--device", "reference", "--skill"]).arg(&made).json();
        assert!(relative_error(&got, &record) < 1e-5, "{family}");
        let refusal = |from: &str| skill("create", &[&base, &"--from", &fixture(from), &"-o", &made]).fails(1);
        assert_has(&refusal(&format!("hf/{family}")), &["no tensor", "differs"]);
        assert_has(&refusal("hf/llama"), &["structure"]);
        assert_has(&skill("create", &[&base, &"--from", &tuned.path(), &"-o", &base]).fails(1), &["the base itself"]);
    }
}

#[test]
fn a_merged_lora_gives_the_logits_of_peft() {
    let scratch = Scratch::new();
    let base = scratch.path().join("base.cmf");
    let made = scratch.path().join("made.cmf");
    for name in ["llama-plain", "qwen2-saved_head", "qwen3_5-plain", "qwen3_moe-experts", "gemma3_wrapped-embedding"] {
        let lora = fixture("lora").join(name);
        let record = read_json(&lora.join("expected.json"));
        let source = fixture("hf").join(record["base"].as_str().unwrap());
        lowbeam("convert", source, &["--codec", "bf16", "-o"]).arg(&base).succeeds();
        skill("create", &[&base, &"--from", &lora, &"-o", &made, &"--codec", &"f32"]).succeeds();
        assert_results(&base, &made, &record);
    }
}

#[test]
fn skills_move_into_and_out_of_a_file() {
    let scratch = Scratch::new();
    let model = scratch.unpack("qwen3-q4tp");
    let ferry = scratch.unpack("qwen3-standalone_skill");
    let record = read_json(&fixture("cmf/qwen3-standalone_skill.json"));
    let exported = scratch.path().join("out.cmf");
    let plain = || {
        (
            logits(&model, &record, &[]).json(),
            lowbeam("run", &model, &["Hi", "-n", "9", "--seed", "1"]).succeeds().stdout,
        )
    };
    let before = plain();
    skill("add", &[&model, &ferry]).succeeds();
    assert_has(&skill("add", &[&model, &ferry]).fails(1), &["ferry already"]);
    assert_has(&skill("add", &[&model, &ferry, &"--name", &"a.b"]).fails(1), &["a.b", "A-Z"]);
    skill("add", &[&model, &ferry, &"--name", &"ferry-2"]).succeeds();
    skill("export", &[&model, &"ferry", &"-o", &exported]).succeeds();
    skill("remove", &[&model, &"ferry"]).succeeds();
    assert_has(&skill("remove", &[&model, &"ferry"]).fails(1), &["no skill ferry", "it has ferry-2"]);
    assert_eq!((names(&model), names(&exported), plain()), (vec!["ferry-2".into()], vec!["ferry".into()], before));
    for source in [Path::new("ferry-2"), &ferry, &exported] {
        assert_results(&model, source, &record);
    }
    lowbeam("verify", &model, &[]).succeeds();
    assert_has(&skill("add", &[&scratch.unpack("qwen3-q8_2f"), &ferry]).fails(1), &["ferry", "another base"]);
    assert_has(&skill("add", &[&fixture("gguf/llama-f16.gguf"), &ferry]).fails(1), &["lowbeam convert"]);
}

#[test]
fn a_tensor_of_the_wrong_shape_is_refused_by_name() {
    let scratch = Scratch::new();
    let model = scratch.unpack("qwen3-q4tp");
    let bad = scratch.path().join("bad.cmf");
    for name in ["model.layers.0.self_attn.o_proj.weight", "model.layers.99.mlp.up_proj.weight"] {
        let mut writer = lowbeam_format::Checkpoint::open(&model).unwrap().create_skill(&bad, "bad", &[name]).unwrap();
        writer.add(&lowbeam_codec::Tensor::from_f32(name, vec![3, 32], &[0.5; 96])).unwrap();
        writer.finish().unwrap();
        assert_has(&lowbeam("run", &model, &["Hi", "--skill"]).arg(&bad).fails(1), &["bad", name]);
        assert_has(&skill("add", &[&model, &bad]).fails(1), &[name]);
    }
}

#[test]
fn neither_a_kill_nor_a_rival_damages_the_file() {
    let scratch = Scratch::new();
    let model = scratch.unpack("qwen3-q4tp");
    let ferry = scratch.unpack("qwen3-standalone_skill");
    let add = |name: &str| skill("add", &[&model, &ferry, &"--name", &name]).stdout(Stdio::null()).spawn().unwrap();
    let mut known = Vec::new();
    for round in 0..20 {
        let files = files_in(scratch.path());
        let mut child = add(&format!("s{round}"));
        // The clock starts when the writing does.
        while files_in(scratch.path()) == files && child.try_wait().unwrap().is_none() {}
        std::thread::sleep(std::time::Duration::from_micros(30 * round * round));
        child.kill().and_then(|()| child.wait()).unwrap();
        lowbeam("verify", &model, &[]).succeeds();
        let now = names(&model);
        assert!(now == known || now == [known, vec![format!("s{round}")]].concat());
        known = now;
    }
    if cfg!(unix) {
        let rivals = ["a", "b", "c", "d"].map(add);
        assert!(rivals.into_iter().all(|mut child| child.wait().unwrap().success()));
        assert_eq!(names(&model).len(), known.len() + 4);
    }
    assert!(fs::metadata(&model).is_ok_and(|file| !file.permissions().readonly()));
}
